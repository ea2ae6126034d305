package negotiate

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func awaitPull(t *testing.T, ln net.Listener, want func(*listener) bool) {
	t.Helper()
	l := negotiator(ln)
	require.Eventually(t, func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		return want(l)
	}, patience, time.Millisecond)
}

func TestSharedListenerStopsPullingOnceAcceptHasAnEarlierConnection(t *testing.T) {
	p := newProcess(t, HostConfig{SHM: newSHM(t)}).untimed()
	p.sharedGrace = time.Hour
	ln := p.listen(ListenConfig{})
	earlier := p.dialByHand(SHM, ln)
	heir := inherit(t, ln)
	accepted := background(t, ln.Accept)
	awaitPull(t, ln, func(l *listener) bool { return l.reserved })
	require.NoError(t, earlier.join())
	server, err := accepted()
	requireTransport(t, SHM, closing(t, server, err))

	awaitPull(t, ln, func(l *listener) bool { return l.hurry == nil })
	requireExactStreams(t, dialPlain(t, ln), accept(t, heir))
}
