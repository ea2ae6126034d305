// Package kills holds only tests. They kill and stop the process at the other
// end of shared-memory connections, and check what the survivor is left with.
package kills
