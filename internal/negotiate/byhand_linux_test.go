package negotiate

import (
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/internal/engine/stack"
	"github.com/rsock-go/rnet/internal/engine/stream"
)

// offerTo returns the offer that a dial of ln makes.
func offerTo(ln net.Listener) offer {
	return offer{flow: flowOf(netip.MustParseAddrPort("127.0.0.1:0"), addrPortOf(ln.Addr()))}
}

func (p process) makeOffer(transport Transport, dst netip.AddrPort, o offer) (*stream.Stream, error) {
	return p.dialTagged(transport, dst, o.encode())
}

func (p process) dialTagged(transport Transport, dst netip.AddrPort, tag []byte) (*stream.Stream, error) {
	cfg := stack.DialConfig{Tag: tag, Preamble: dialerPreamble}
	if transport == RDMA && dst.Addr().IsLoopback() {
		cfg.Source = netip.MustParseAddrPort("127.0.0.1:0")
	}
	s, err := p.stack(transport).Dial(p.ctx, dst, cfg)
	if err == nil {
		p.t.Cleanup(s.Reset)
		err = s.SetDeadline(time.Now().Add(patience))
	}
	return s, err
}

func dialMarked(t *testing.T, ln net.Listener, m mark) *net.TCPConn {
	d := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error { return setMark(raw, true, m) }}
	conn, err := d.Dial("tcp", ln.Addr().String())
	require.NoError(t, closing(t, conn, err).SetDeadline(time.Now().Add(patience)))
	return conn.(*net.TCPConn)
}

func readGreeting(t *testing.T, tcp net.Conn) greeting {
	b := make([]byte, greetingSize)
	_, err := io.ReadFull(tcp, b)
	require.NoError(t, err)
	g, err := decodeGreeting(b)
	require.NoError(t, err)
	return g
}

// A handDial is a dialer played by hand, which has been greeted.
type handDial struct {
	process
	transport Transport
	stream    *stream.Stream
	tcp       *net.TCPConn
	greeting
}

func (p process) dialByHand(transport Transport, ln net.Listener) handDial {
	s, err := p.makeOffer(transport, addrPortOf(ln.Addr()), offerTo(ln))
	require.NoError(p.t, err)
	tcp := dialMarked(p.t, ln, mark{transport: transport})
	return handDial{p, transport, s, tcp, readGreeting(p.t, tcp)}
}

func (h *handDial) join() error { return join(h.ctx, h.stream, h.transport, &h.secret, 0, 0) }
