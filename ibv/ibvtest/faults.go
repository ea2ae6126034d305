package ibvtest

import (
	"net/netip"
	"slices"

	"github.com/rsock-go/rnet/ibv"
)

// FailCall makes the nth fallible verbs call from now, counted from 1, fail
// with EIO. Zero cancels. Every method that returns an error counts, other than
// CQ.Wait and Listener.Accept. A failed call has no effect, except that Close
// and Deregister still free their object, and Poll leaves its CQ dead.
func (h *Host) FailCall(n int) {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	h.callsToFailure.Store(int64(n))
}

// Pause stops the host's process as seen from outside. Its devices still
// receive and acknowledge, but its events, CQ notifications, connection
// requests and answers wait for Resume. Calls made meanwhile do work.
func (h *Host) Pause() {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	h.paused = true
}

// Resume ends a Pause.
func (h *Host) Resume() {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	h.resume()
}

func (h *Host) resume() {
	h.paused = false
	for _, changed := range h.pausedWaits {
		changed.Broadcast()
	}
	h.pausedWaits = nil
	h.startDispatch()
}

// Vanish cuts the host off for good, and tells nobody. Its objects must still
// be closed.
func (h *Host) Vanish() {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	h.vanished = true
	h.f.linksChanged()
}

// Silence makes the port that has addr drop every packet, both ways, until it is
// called with false. It tells nobody: the port looks active, and Resolve succeeds
// as with a cached neighbour. Sends and connection requests fail only after
// Config.RetryTimeout, and a disconnect is lost.
func (h *Host) Silence(addr netip.Addr, silent bool) {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	if p := h.ownPort(addr); p != nil {
		p.silent = silent
		h.f.linksChanged()
	}
}

// LimitPackets makes the port that has addr drop every request whose payload is
// over that many bytes, both ways, as a link with too small an MTU does. It tells
// nobody: the request holds up its QP, and fails after Config.RetryTimeout. The
// connection manager's messages pass. Zero ends the limit.
func (h *Host) LimitPackets(addr netip.Addr, bytes int) {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	if bytes < 0 {
		_ = h.f.violation("LimitPackets to %d bytes", bytes)
	} else if p := h.ownPort(addr); p != nil {
		p.maxPayload = bytes
		h.f.linksChanged()
	}
}

// Inject makes a fault happen at the port that has addr, and reports it to
// whoever would hear of it.
//
//   - EventPortDown stops the port's traffic until EventPortUp. Connections
//     survive an outage shorter than Config.RetryTimeout.
//   - EventDeviceFatal flushes the device's QPs, and EventDeviceRemoved does not.
//     Either takes the device away until [Host.RestoreDevice].
//   - EventAddrChange goes to the port's connections, and changes nothing.
//   - EventQPError, EventCQError and EventSRQError break every object of that
//     kind on the device.
func (h *Host) Inject(addr netip.Addr, fault ibv.EventType) {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	p := h.ownPort(addr)
	if p == nil {
		return
	}
	// An adapter that nobody has open has an empty device for the moment.
	d := p.adapter.retain()
	defer d.release()
	event := ibv.Event{Type: fault}
	switch fault {
	case ibv.EventPortDown, ibv.EventPortUp:
		p.down, event.Port = fault == ibv.EventPortDown, p.num
		d.publish(event)
	case ibv.EventDeviceFatal, ibv.EventDeviceRemoved:
		d.remove(event)
	case ibv.EventAddrChange:
		for e := range d.eachEndpoint {
			if e.port == p {
				e.emitLater(event)
			}
		}
	case ibv.EventQPError:
		for q := range d.eachQP {
			q.fault()
		}
	case ibv.EventCQError:
		for _, c := range d.cqs {
			c.fault()
		}
	case ibv.EventSRQError:
		for _, s := range d.srqs {
			s.fault()
		}
	default:
		_ = h.f.violation("Inject: %q is not a fault", fault)
	}
	h.f.linksChanged()
}

// RestoreDevice brings back the failed or removed device that has addr, as a
// new [ibv.Device].
func (h *Host) RestoreDevice(addr netip.Addr) {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	if p := h.ownPort(addr); p != nil {
		p.adapter.absent = false
	}
}

// FailQP puts the QP of one of the host's connections in the error state, with
// EventQPError, and reports whether there was one.
func (h *Host) FailQP(local, remote netip.AddrPort) bool {
	h.f.mu.Lock()
	defer h.f.mu.Unlock()
	for d := range h.eachDevice {
		for q := range d.eachQP {
			if e := q.endpoint; e != nil && e.local == local && e.remote == remote {
				q.fault()
				return true
			}
		}
	}
	return false
}

func (h *Host) ownPort(addr netip.Addr) *port {
	p := h.f.byAddr[canonical(addr)]
	if p == nil || p.adapter.host != h {
		_ = h.f.violation("the host has no address %v", addr)
		return nil
	}
	return p
}

func (h *Host) eachDevice(yield func(*device) bool) {
	for _, a := range h.adapters {
		if a.device != nil && !yield(a.device) {
			return
		}
	}
}

// remove takes the device and its adapter away.
func (d *device) remove(event ibv.Event) {
	d.dead, d.adapter.absent, d.adapter.device = true, true, nil
	d.publish(event)
	for _, c := range d.cqs {
		c.interrupt()
	}
	if event.Type == ibv.EventDeviceFatal {
		for q := range d.eachQP {
			q.enterError()
		}
	}
	for e := range d.eachEndpoint {
		if e.state == connecting {
			e.finishConnect(&ibv.EventError{Event: event})
		} else if event.Type == ibv.EventDeviceRemoved {
			e.emitLater(event)
		}
	}
	for _, sharing := range d.host.listeners {
		for _, l := range sharing {
			l.requests = slices.DeleteFunc(l.requests, func(e *endpoint) bool {
				if e.dev == d {
					e.free()
				}
				return e.dev == d
			})
		}
	}
}

// linksChanged makes whatever waits on a peer look at its link again.
func (f *Fabric) linksChanged() {
	for _, h := range f.hosts {
		for d := range h.eachDevice {
			for q := range d.eachQP {
				q.recheckObstacle()
			}
			for e := range d.eachEndpoint {
				if e.state == connecting && e.peer != nil && !e.linked() {
					f.timeouts.after(f.cfg.RetryTimeout, e.giveUpIfCutOff)
				}
			}
		}
	}
}
