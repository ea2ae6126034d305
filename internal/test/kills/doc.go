// Package kills holds only tests. They kill and stop the process at the other end
// of a connection, or let it exit, and check what the survivor is left with. The
// connections are bare paths on shm, and those of network tcp that have such a path.
package kills
