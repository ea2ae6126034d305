// Package twohosts holds only tests. One binary runs in two guests that a wire
// joins, and breaks the wire, the device and the processes under real RDMA
// traffic. lab/test-two-hosts starts both; anywhere else the test is skipped.
//
// A fault ends a connection of network rdma. One of network tcp keeps its TCP
// connection and goes on: integration/survive has the long test of that.
package twohosts
