package rnethttp

import (
	"fmt"
	"math"
	"strconv"

	"github.com/rsock-go/rnet"
)

// A share is one transport's part of all three, in percent. Each is nil while there is nothing to divide.
type share struct {
	Conns *percent `json:"conns"`
	Bytes *percent `json:"bytes"`
}

type percent float64

func percentOf(part, whole float64) *percent {
	if whole == 0 {
		return nil
	}
	return new(percent(100 * part / whole))
}

// String shows 0% and 100% only where they are exact.
func (p percent) String() string {
	switch {
	case p > 0 && p < 0.1:
		return "<0.1%"
	case p > 99.9 && p < 100:
		return ">99.9%"
	}
	return fmt.Sprintf("%.1f%%", float64(p))
}

// Whole is p for a meter.
func (p percent) Whole() int { return int(math.Round(float64(p))) }

// sharesOf counts the bytes of both directions.
func sharesOf(transports map[string]rnet.TransportStats) map[string]share {
	var conns, bytes float64
	for _, t := range transports {
		conns += float64(t.Conns)
		bytes += float64(t.BytesSent + t.BytesReceived)
	}
	shares := map[string]share{}
	for name, t := range transports {
		shares[name] = share{percentOf(float64(t.Conns), conns), percentOf(float64(t.BytesSent+t.BytesReceived), bytes)}
	}
	return shares
}

// amount shows a figure of one of [rnet.Stats.Budgets].
func amount(resource string, n int64) string {
	switch {
	case n == math.MaxInt64:
		return "no limit"
	case resource == "memory" || resource == "address_space":
		return size(uint64(n))
	}
	return strconv.FormatInt(n, 10)
}
