package moves

import (
	"context"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/rsock-go/rnet/ibv"
)

// tcpTimeout is when TCP gives up on an outage that is for good.
const tcpTimeout = 20 * time.Second

type faultKind string

const (
	// The host hears of these at once.
	qpError  faultKind = "QP error"
	removal  faultKind = "device removal"
	fatal    faultKind = "device fatal"
	portDown faultKind = "port down"

	failedCall faultKind = "failed verbs call"
	silence    faultKind = "silence"
	pause      faultKind = "pause"
	smallMTU   faultKind = "long packets dropped"
	replace    faultKind = "path replaced"
	yield      faultKind = "paths yielded"
	seizure    faultKind = "path seized"

	// These befall the anchors.
	outage     faultKind = "TCP outage"
	longOutage faultKind = "TCP outage for good"
	death      faultKind = "TCP death"
)

var faultEvents = map[faultKind]ibv.EventType{
	qpError: ibv.EventQPError, removal: ibv.EventDeviceRemoved, fatal: ibv.EventDeviceFatal, portDown: ibv.EventPortDown,
}

type fault struct {
	kind      faultKind
	host      int
	at, lasts time.Duration
	// step, if set, takes the place of at. The fault then races with that call of the programs.
	step int
	// call is the number of the failedCall, counted from at.
	call int
}

func (f fault) onAnchor() bool { return f.kind == outage || f.endsAnchor() }

func (f fault) endsAnchor() bool { return f.kind == longOutage || f.kind == death }

func (s *scenario) anchorEnds() bool { return slices.ContainsFunc(s.faults, fault.endsAnchor) }

func (s *scenario) harmsAnchors() bool { return slices.ContainsFunc(s.faults, fault.onAnchor) }

func (s *scenario) harmsPaths() bool {
	return slices.ContainsFunc(s.faults, func(f fault) bool { return !f.onAnchor() })
}

// allReported reports whether every fault is one that its host is told of.
func (s *scenario) allReported() bool {
	return !slices.ContainsFunc(s.faults, func(f fault) bool { return faultEvents[f.kind] == 0 })
}

func (s *scenario) addFaults(d dice) {
	add := func(kinds ...faultKind) {
		f := fault{kind: pick(d, kinds...), host: d.IntN(2), at: s.someTime(d), call: d.upTo(60)}
		f.lasts = d.wait(pick(d, 100*s.tick(), time.Second, 10*time.Second))
		if d.oneIn(2) {
			f.at, f.step = 0, d.upTo(150)
		}
		s.faults = append(s.faults, f)
	}
	onPaths := pick(d, 1, 1, 2, 3, 5)
	if d.oneIn(3) {
		add(outage, longOutage, death)
		onPaths = pick(d, 0, 0, 1, 2)
	}
	for range onPaths {
		add(qpError, qpError, removal, fatal, portDown, failedCall, silence, silence, pause, smallMTU, replace, replace, yield, yield, seizure)
	}
}

// step counts a call of the programs.
func (w *world) step() {
	if reached, ok := w.steps[int(w.stepCount.Add(1))]; ok {
		close(reached)
		runtime.Gosched()
	}
}

func (w *world) inject(f fault) {
	if f.step > 0 {
		select {
		case <-w.steps[f.step]:
		case <-w.over:
			return
		}
	} else if !w.sleep(f.at) {
		return
	}
	h := w.hosts[f.host]
	switch f.kind {
	case qpError:
		h.Inject(h.addr, ibv.EventQPError)
	case removal, fatal:
		h.Inject(h.addr, faultEvents[f.kind])
		defer h.RestoreDevice(h.addr)
	case portDown:
		h.Inject(h.addr, ibv.EventPortDown)
		defer h.Inject(h.addr, ibv.EventPortUp)
	case failedCall:
		h.FailCall(f.call)
		defer h.FailCall(0)
	case silence:
		h.Silence(h.addr, true)
		defer h.Silence(h.addr, false)
	case pause:
		h.Pause()
		defer h.Resume()
	case smallMTU:
		h.LimitPackets(h.addr, 200)
		defer h.LimitPackets(h.addr, 0)
	case replace:
		t := w.talks[f.call%len(w.talks)]
		t.replaced.Store(t.ends[0].conn.OnPath())
		t.keeper.Replace()
	case yield:
		for tries := 0; tries < 5 && !h.group.MakeRoom(context.Background()) && w.sleep(130*time.Millisecond); tries++ {
		}
	case seizure:
		h.group.SeizeRoom(context.Background())
	case outage:
		for _, t := range w.talks {
			defer t.link.Hold()()
		}
	case longOutage:
		for _, t := range w.talks {
			t.link.Hold()
		}
		w.sleep(tcpTimeout)
		w.killAnchors(f.host, syscall.ETIMEDOUT)
		w.killAnchors(1-f.host, syscall.ETIMEDOUT)
	case death:
		w.killAnchors(f.host, syscall.ECONNRESET)
		defer w.killAnchors(1-f.host, syscall.ETIMEDOUT)
	}
	w.sleep(f.lasts)
}

func (w *world) killAnchors(end int, errno syscall.Errno) {
	for _, t := range w.talks {
		t.link.Kill(end, errno)
	}
}
