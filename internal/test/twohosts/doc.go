// Package twohosts holds only tests. One binary runs in two guests that a wire
// joins, and breaks the wire, the device and the processes under real RDMA
// traffic. lab/test-two-hosts starts both; anywhere else the test is skipped.
//
// Both guests run the same script, and keep in step through files in a folder
// that they share, which no fault on the wire can reach.
package twohosts
