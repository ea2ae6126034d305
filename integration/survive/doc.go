// Package survive holds only tests. One binary runs in two guests that have TCP on
// one link and Soft-RoCE on two others, and breaks those links under connections
// of network tcp. lab/test-survival starts both; anywhere else the test is skipped.
package survive
