package shm

import "github.com/rsock-go/rnet/ibv"

const (
	maxCQEntries = 1 << 30
	maxSendDepth = 1 << 14
	maxSGE       = 64
	maxInline    = 4 << 20
)

// Attr gives every link one name, so that statistics kept by name stay bounded.
func (l *link) Attr() ibv.DeviceAttr {
	return ibv.DeviceAttr{
		Name:              "shm",
		Ports:             1,
		CompletionVectors: 1,
		MaxQP:             maxEndpoints,
		MaxCQ:             1,
		MaxCQEntries:      maxCQEntries,
		MaxSendDepth:      maxSendDepth,
		MaxSRQDepth:       recvSlots,
		MaxReceiveMemory:  l.provider.arenaSize + l.provider.spareSize,
		MaxSGE:            maxSGE,
		RetriesRNR:        true,
		DisconnectFlushes: true,
		DisconnectStatus:  ibv.StatusRetryExceeded, // nothing times out here: the peer's QP is gone
		SinglePeer:        true,
		PeerSharesCores:   true,
		FixedLimits:       true,
		CopiesOnPost:      true,
		NoticesPeerDeath:  true,
	}
}

func (l *link) QueryPort(port int) (ibv.PortAttr, error) {
	if port != 1 {
		return ibv.PortAttr{}, invalid("the device has no port %d", port)
	}
	return ibv.PortAttr{Active: !l.ended(), LinkLayer: ibv.LinkMemory}, nil
}

// Subscribe tells a late subscriber too that the link has ended.
func (l *link) Subscribe(handler func(ibv.Event)) (cancel func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.subscribers[&handler] = struct{}{}
	if l.finished {
		l.notify(handler, l.removal())
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.subscribers, &handler)
	}
}
