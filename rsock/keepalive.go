package rsock

import (
	"net"
	"time"
)

const (
	defaultKeepAlive = 15 * time.Second
	// quietChecks is how many looks at a connection make up its idle time, which
	// spares every message a look at the clock.
	quietChecks = 4
)

// keepAlive probes a quiet peer, since an idle QP notices nothing by itself.
type keepAlive struct {
	enabled        bool
	idle, interval time.Duration
	timer          *time.Timer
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

func (k *keepAlive) stop() {
	if k.timer != nil {
		k.timer.Stop()
	}
}

func (c *stream) needsKeepAlive() bool {
	return c.keepAlive.enabled && c.phase == phaseOpen && !c.device.attr.NoticesPeerDeath
}

func (c *stream) scheduleKeepAlive() {
	k := &c.keepAlive
	k.quiet = 0
	switch {
	case !c.needsKeepAlive():
		k.stop()
	case k.timer == nil:
		k.timer = time.AfterFunc(k.idle/quietChecks, c.checkAlive)
	default:
		k.timer.Reset(k.idle / quietChecks)
	}
}

func (c *stream) checkAlive() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.needsKeepAlive() {
		return
	}
	k := &c.keepAlive
	if k.quiet++; k.heard {
		k.heard, k.quiet = false, 0
	}
	if k.quiet < quietChecks {
		k.timer.Reset(k.idle / quietChecks)
		return
	}
	c.probe()
	k.timer.Reset(k.interval)
}

// probe sends a probe, unless a completion that would tell as much is awaited.
// The device repeats it until its retries run out.
func (c *stream) probe() {
	if c.phase == phaseOpen && c.signaledInFlight == 0 && !c.slots.Low(probeReserve) {
		c.counts.Probes++
		c.sendProbe()
	}
}

// SetKeepAlive turns the probing of a quiet peer on or off.
func (c *Conn) SetKeepAlive(keepalive bool) error {
	return c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: keepalive, Idle: -1, Interval: -1})
}

// SetKeepAlivePeriod sets how long the peer may be quiet before it is probed.
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error {
	return c.set(func() {
		c.keepAlive.idle = keepAlivePeriod(d, c.keepAlive.idle)
		c.scheduleKeepAlive()
	})
}

// SetKeepAliveConfig is as on a *net.TCPConn. Count is ignored: the device
// repeats a probe itself, and one that stays unanswered ends the queue pair.
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return c.set(func() {
		c.keepAlive.configure(config)
		c.scheduleKeepAlive()
	})
}
