package negotiate

import (
	"context"
	"fmt"
	"net"
	"time"
)

const (
	// A port that has no post is tried after pauses that double from firstRebind.
	firstRebind, maxRebind = time.Millisecond, time.Second
	// maxVigil bounds a wait at a post, which need not be the holder's.
	maxVigil = 10 * time.Second
)

// One of the processes that share a TCP port holds its number on each transport. It
// also has a post: a Unix socket that never accepts. The others queue there, and so
// are woken when it closes or dies.
func (l *listener) postName(transport Transport) string {
	return fmt.Sprintf("@rnet-holder/%v/%v", transport, canonical(l.addr))
}

// tendPorts puts up the posts of the ports that l holds, and waits for the others.
func (l *listener) tendPorts() {
	if l.netns != processNamespace() { // where the workers run
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, transport := range fastTransports {
		if held := l.streams[transport] != nil; l.serves[transport] {
			l.workers.Go(func() {
				if held || l.takeOver(transport) {
					l.putUpPost(transport)
				}
			})
		}
	}
}

func (l *listener) putUpPost(transport Transport) {
	if post, err := net.Listen("unix", l.postName(transport)); err == nil { // without it the others poll
		l.mu.Lock()
		defer l.mu.Unlock()
		l.posts = append(l.posts, post)
	}
}

// takeOver binds a port once its holder has let go. It reports false after Close.
func (l *listener) takeOver(transport Transport) bool {
	var vigil net.Conn
	defer func() {
		if vigil != nil {
			_ = vigil.Close()
		}
	}()
	for pause := firstRebind; l.ctx.Err() == nil; pause = min(2*pause, maxRebind) {
		if vigil == nil {
			vigil, _ = new(net.Dialer).DialContext(l.ctx, "unix", l.postName(transport))
		}
		began := time.Now()
		if vigil != nil && l.seesPostGo(vigil) {
			_ = vigil.Close()
			vigil = nil
		}
		if l.rebind(transport) {
			return true
		}
		if time.Since(began) > maxRebind {
			pause = firstRebind
		}
		select {
		case <-time.After(pause):
		case <-l.ctx.Done():
		}
	}
	return false
}

func (l *listener) seesPostGo(vigil net.Conn) bool {
	ctx, cancel := context.WithTimeout(l.ctx, maxVigil)
	defer cancel()
	defer interruptWhenDone(ctx, vigil)()
	_, err := vigil.Read(make([]byte, 1))
	return !isTimeout(err)
}

func (l *listener) rebind(transport Transport) bool {
	if l.ctx.Err() != nil {
		return false
	}
	ln, err := l.listenForOffers(transport) // it refuses them all, so nobody need accept
	if err != nil {
		return false
	}
	l.mu.Lock()
	open := l.ctx.Err() == nil
	if open {
		l.streams[transport] = ln
	}
	if l.mu.Unlock(); !open {
		_ = ln.Close()
	}
	return open
}
