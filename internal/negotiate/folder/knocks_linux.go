package folder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/pollfile"
	"github.com/rsock-go/rnet/internal/leaf/repeat"
)

// maxKnocks bounds the processes that one dial asks.
const maxKnocks = 64

// Knocks are one dial's connections to the signs for its destination. A listener
// promises there before it greets. So the dialer can rule a greeting out at any
// moment, as its exit does, or else knows that one is coming.
type Knocks struct {
	// Bare says that one of the listeners forbids TCP.
	Bare bool

	flow     Flow
	sockets  []pollfile.File
	hearing  sync.WaitGroup
	declined context.Context
	decline  context.CancelFunc

	mu sync.Mutex
	// open counts the listeners that have not declined, and disowned those that lack the connection.
	open, disowned int
	promised       bool
	// cutShort says that Withdraw has found one of them open.
	cutShort bool
}

// Knock says at every sign that a connection is coming. It waits for nobody.
// The caller must call Withdraw.
func (s Signs) Knock(coming Flow) (*Knocks, error) {
	d, err := openDir(s.listing.path)
	if err != nil {
		return nil, err
	}
	defer d.close()
	k := &Knocks{flow: coming}
	k.declined, k.decline = context.WithCancel(context.Background())
	var failure error
	for _, name := range s.names {
		if _, dead := s.listing.dead.Load(name); dead {
			continue
		}
		sign, ok := parseSign(name)
		if !ok {
			continue
		}
		socket, err := knockAt(d, sign)
		switch {
		case err == nil:
			k.sockets, k.Bare = append(k.sockets, socket), k.Bare || sign.bare
		case errors.Is(err, unix.ECONNREFUSED):
			s.listing.bury(d, name)
		case !errors.Is(err, unix.ENOENT) && !errors.Is(err, errNotSocket):
			failure = folderError(s.listing.path, err) // which may be no concern of this dial's listener
		}
		if len(k.sockets) > maxKnocks {
			k.Withdraw(nil)
			return nil, fmt.Errorf("more than %d processes have this address in %s", maxKnocks, s.listing.path)
		}
	}
	if k.open = len(k.sockets); k.open == 0 {
		return nil, cmp.Or(failure, ErrNoSign)
	}
	k.say(saysComing)
	return k, nil
}

func knockAt(d dir, s sign) (pollfile.File, error) {
	n, err := d.node(s.name())
	if err != nil {
		return pollfile.File{}, err
	}
	defer n.close()
	fd, err := n.connect(unix.SOCK_SEQPACKET)
	if err != nil {
		return pollfile.File{}, err
	}
	return pollfile.New(fd, "knock")
}

// say ignores a failure, which hear finds too.
func (k *Knocks) say(kind byte) {
	message := encodeMessage(kind, k.flow)
	k.each(func(fd int) { _ = send(fd, message...) })
}

func (k *Knocks) each(call func(fd int)) {
	for _, socket := range k.sockets {
		_ = socket.Raw.Control(func(fd uintptr) { call(int(fd)) })
	}
}

// Connected asks for a greeting. bare says that the dialer forbids TCP.
func (k *Knocks) Connected(f Flow, bare bool) {
	if k.flow = f; bare {
		k.say(saysBare)
	} else {
		k.say(saysConnected)
	}
	for _, socket := range k.sockets {
		k.hearing.Go(func() { k.hear(socket) })
	}
}

func (k *Knocks) hear(socket pollfile.File) {
	var answer [1]byte
	_ = socket.Raw.Read(func(fd uintptr) bool {
		var err error
		repeat.Interrupting(func() { _, err = unix.Read(int(fd), answer[:]) })
		return !errors.Is(err, unix.EAGAIN)
	})
	if answer[0] != promises {
		repeat.Interrupting(func() { _ = socket.Close() })
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	switch answer[0] {
	case promises:
		k.promised = true
		return
	case disowns:
		k.disowned++
	}
	if k.open--; k.open == 0 {
		k.decline()
	}
}

// Declined is closed once no listener is left that might greet. k may be nil.
func (k *Knocks) Declined() <-chan struct{} {
	if k == nil {
		return nil
	}
	return k.declined.Done()
}

// WhenDeclined runs f in a goroutine of its own, if the listeners decline before Withdraw.
func (k *Knocks) WhenDeclined(f func()) {
	context.AfterFunc(k.declined, func() {
		if !errors.Is(k.Err(), errUngreeted) {
			f()
		}
	})
}

// Err says why no greeting comes, once Declined is closed or the stream has begun without one.
func (k *Knocks) Err() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case k.disowned == len(k.sockets):
		return ErrDisowned
	case k.cutShort:
		return errUngreeted
	}
	return errTurnedAway
}

// Withdraw is called once. Unless it reports a promise, no listener will greet.
// greeted is nil unless one has.
func (k *Knocks) Withdraw(greeted *GreetingID) (promised bool) {
	if greeted != nil {
		k.each(func(fd int) { _ = send(fd, append([]byte{saysGreeted}, greeted[:]...)...) })
	}
	k.mu.Lock()
	k.cutShort = k.open > 0
	k.mu.Unlock()
	k.each(func(fd int) { _ = unix.Shutdown(fd, unix.SHUT_RD) }) // later promises fail
	k.hearing.Wait()
	repeat.Interrupting(func() {
		for _, socket := range k.sockets {
			_ = socket.Close()
		}
	})
	return k.promised
}

func send(fd int, message ...byte) error {
	return unix.Send(fd, message, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

// closePassed closes a socket whose unread messages may carry descriptors.
func closePassed(fd int) { repeat.Interrupting(func() { _ = unix.Close(fd) }) }
