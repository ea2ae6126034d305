//go:build !linux

package routes

import "net/netip"

// A Table knows nothing where there is no netlink.
type Table struct{}

// Open returns such a table.
func Open() (*Table, error) { return new(Table), nil }

// Share is as Open.
func Share() (*Table, error) { return Open() }

// Close does nothing.
func (*Table) Close() {}

// IsLocal never knows.
func (*Table) IsLocal(netip.Addr, uint32) (local, known bool) { return false, false }
