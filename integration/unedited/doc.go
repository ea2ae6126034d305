// Package unedited holds only tests, behind the build tag programs. They build
// third-party programs with rnet go, and run them in a network namespace that has only
// loopback. The module in the folder programs pins their versions.
package unedited
