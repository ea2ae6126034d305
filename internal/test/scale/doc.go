// Package scale holds only tests. They check what many connections cost, and
// that all of it comes back. Speeds are measured in bench.
//
// With RNET_TEST_RDMA set, only the cases on that device run.
package scale
