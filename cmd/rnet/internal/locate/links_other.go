//go:build !linux

package locate

import "net/netip"

func virtualLinkTo(netip.Addr) string { return "" }
