// Package anchortest gives the tests of package anchor what the kernel and the
// negotiation give a program: a TCP connection, simulated so that it works on a
// fake clock, and paths that join it.
package anchortest
