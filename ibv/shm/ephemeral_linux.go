package shm

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"strings"
	"time"
)

// ephemeralLifetime is how long a link goes by the settings that it has read.
const ephemeralLifetime = time.Second

var (
	defaultEphemeral = span{32768, 61000}
	unprivileged     = span{1024, 1 << 16}
)

// ephemeralPorts are the ports that the kernel would choose from.
type ephemeralPorts struct {
	span
	reserved []span
	read     time.Time
}

// readEphemeralPorts reads the settings of the calling thread's namespace.
func readEphemeralPorts() (*ephemeralPorts, error) {
	e := &ephemeralPorts{span: defaultEphemeral, read: time.Now()}
	text, err := readProc("sys/net/ipv4/ip_local_port_range")
	if err != nil {
		return nil, err
	}
	if ports, ok := parsePorts(text); ok {
		e.span = ports
	}
	if text, err = readProc("sys/net/ipv4/ip_local_reserved_ports"); err != nil {
		return nil, err
	}
	for item := range strings.SplitSeq(text, ",") {
		if ports, ok := parsePorts(item); ok {
			e.reserved = append(e.reserved, ports)
		}
	}
	return e, nil
}

// parsePorts reads one port, or the first and the last of a run.
func parsePorts(text string) (span, bool) {
	n := numbers(text)
	if len(n) == 0 || n[0] > n[len(n)-1] || n[len(n)-1] > math.MaxUint16 {
		return span{}, false
	}
	return span{int(n[0]), int(n[len(n)-1]) + 1}, true
}

// pick returns a port of within that is neither reserved nor taken: the first
// from a random start.
func (e *ephemeralPorts) pick(within span, taken ...*portSet) (uint16, bool) {
	start := within.start + rand.IntN(within.end-within.start)
	for _, part := range [...]span{{start, within.end}, {within.start, start}} {
		for word := part.start / 64; word*64 < part.end; word++ {
			free := part.bits(word)
			for _, set := range taken {
				free &^= set.word(word)
			}
			for i := 0; free != 0 && i < len(e.reserved); i++ {
				free &^= e.reserved[i].bits(word)
			}
			if free != 0 {
				return uint16(word*64 + bits.TrailingZeros64(free)), true
			}
		}
	}
	return 0, false
}

// bits returns the part of s that falls in one word of a portSet.
func (s span) bits(word int) uint64 {
	below := func(port int) uint64 { return 1<<max(port-word*64, 0) - 1 }
	return below(s.end) &^ below(s.start)
}

// A portSet is a bitmap that grows by blocks, so that a few ports cost little.
type portSet [16]*[64]uint64

func (s *portSet) word(i int) uint64 {
	if block := s[i/64]; block != nil {
		return block[i%64]
	}
	return 0
}

func (s *portSet) has(port uint16) bool { return s.word(int(port/64))&(1<<(port%64)) != 0 }

func (s *portSet) add(port uint16) {
	if s[port/4096] == nil {
		s[port/4096] = new([64]uint64)
	}
	s[port/4096][port/64%64] |= 1 << (port % 64)
}

func (s *portSet) remove(port uint16) { s[port/4096][port/64%64] &^= 1 << (port % 64) }
