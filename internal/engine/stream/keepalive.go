package stream

import (
	"net"
	"time"

	"github.com/rsock-go/rnet/internal/engine/queuepair"
)

const (
	defaultKeepAlive = 15 * time.Second
	// quietChecks is how many checks make up the idle time, which spares every
	// message a reading of the clock.
	quietChecks = 4
)

// keepAlive probes a quiet peer, since an idle QP notices nothing by itself.
type keepAlive struct {
	timer          timer
	idle, interval time.Duration
	enabled        bool
	// heard says that a message came since the last check.
	heard bool
	quiet int
}

// configure reads cfg as package net does: zero is the default, and a negative
// value keeps what was there.
func (k *keepAlive) configure(cfg net.KeepAliveConfig) {
	k.enabled = cfg.Enable
	k.idle, k.interval = keepAlivePeriod(cfg.Idle, k.idle), keepAlivePeriod(cfg.Interval, k.interval)
}

func keepAlivePeriod(asked, was time.Duration) time.Duration {
	switch {
	case asked > 0:
		return max(asked, time.Millisecond)
	case asked < 0 && was > 0:
		return was
	}
	return defaultKeepAlive
}

func (s *Stream) restartKeepAlive() {
	k := &s.keepAlive
	if k.quiet = 0; k.enabled && s.qp.State() == queuepair.Open && !s.qp.Attr().NoticesPeerDeath {
		k.timer.start(k.idle / quietChecks)
	} else {
		k.timer.stop()
	}
}

func (s *Stream) checkKeepAlive() {
	k := &s.keepAlive
	if k.quiet++; k.heard {
		k.heard, k.quiet = false, 0
	}
	if k.quiet < quietChecks {
		k.timer.start(k.idle / quietChecks)
		return
	}
	k.timer.start(k.interval)
	s.qp.Probe()
}

func (s *Stream) SetKeepAlivePeriod(d time.Duration) error {
	return s.set(func() {
		s.keepAlive.idle = keepAlivePeriod(d, s.keepAlive.idle)
		s.restartKeepAlive()
	})
}

func (s *Stream) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return s.set(func() {
		s.keepAlive.configure(config)
		s.restartKeepAlive()
	})
}
