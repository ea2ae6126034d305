package rnet_test

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
)

// requireAsNet requires the error that package net gave, but for the network's name.
func requireAsNet(t *testing.T, network string, want, got error) {
	t.Helper()
	require.Error(t, want)
	require.IsType(t, want, got)
	renamed := *want.(*net.OpError) //nolint:errorlint // callers assert the type
	renamed.Net = network
	require.EqualError(t, got, renamed.Error())
	require.Equal(t, renamed.Timeout(), got.(*net.OpError).Timeout()) //nolint:errorlint // as above
}

func asTCP(network string) string {
	return strings.NewReplacer("rdma", "tcp", "shm", "tcp").Replace(network)
}

func TestBadAddressesFailAsInNet(t *testing.T) {
	for _, c := range []struct{ network, address string }{
		{"tcp", "127.0.0.1"}, {"tcp", "127.0.0.1:65536"}, {"tcp", "::1:80"}, {"tcp", "[::1:80"},
		{"tcp4", "[::1]:80"}, {"tcp6", "127.0.0.1:80"},
		{"shm", "127.0.0.1"}, {"shm", "127.0.0.1:-1"},
		{"rdma", "127.0.0.1"}, {"rdma4", "[::1]:80"}, {"rdma6", "127.0.0.1:80"},
		{"tcp5", "127.0.0.1:80"}, {"", ""},
	} {
		t.Run(c.network+" "+c.address, func(t *testing.T) {
			_, want := net.Dial(asTCP(c.network), c.address)
			conn, err := rnet.Dial(c.network, c.address)
			requireAsNet(t, c.network, want, err)
			assert.True(t, conn == nil) //nolint:testifylint // Nil accepts a typed nil

			_, want = net.Listen(asTCP(c.network), c.address)
			ln, err := rnet.Listen(c.network, c.address)
			requireAsNet(t, c.network, want, err)
			assert.True(t, ln == nil) //nolint:testifylint // as above
		})
	}
}

func TestDialsFailAsInNet(t *testing.T) {
	address := listen(t, rnet.ListenConfig{}, "tcp", "127.0.0.1:0").Addr().String()
	canceled, cancel := context.WithCancel(t.Context())
	cancel()
	for name, c := range map[string]struct {
		ctx     context.Context
		dialer  net.Dialer
		address string
		is      error
	}{
		"no address":   {t.Context(), net.Dialer{}, "", nil},
		"canceled":     {canceled, net.Dialer{}, address, context.Canceled},
		"timeout":      {t.Context(), net.Dialer{Timeout: -1}, address, context.DeadlineExceeded},
		"deadline":     {t.Context(), net.Dialer{Timeout: time.Hour, Deadline: time.Unix(1, 0)}, address, context.DeadlineExceeded},
		"local type":   {t.Context(), net.Dialer{LocalAddr: &net.UDPAddr{}}, address, nil},
		"local family": {t.Context(), net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv6loopback}}, address, nil},
	} {
		for _, network := range []string{"tcp", "shm", "rdma"} {
			t.Run(name+" "+network, func(t *testing.T) {
				_, want := c.dialer.DialContext(c.ctx, "tcp", c.address)
				d := rnet.Dialer{Timeout: c.dialer.Timeout, Deadline: c.dialer.Deadline, LocalAddr: c.dialer.LocalAddr}
				_, err := d.DialContext(c.ctx, network, c.address)
				requireAsNet(t, network, want, err)
				if c.is != nil {
					assert.ErrorIs(t, err, c.is)
				}
			})
		}
	}

	t.Run("after an offer", func(t *testing.T) {
		control := func(string, string, syscall.RawConn) error { return syscall.EPERM }
		_, want := (&net.Dialer{Control: control}).Dial("tcp", address)
		_, err := (&rnet.Dialer{Control: control}).Dial("tcp", address)
		requireAsNet(t, "tcp", want, err)
	})
	t.Run("port in use", func(t *testing.T) {
		_, want := net.Listen("tcp", address)
		_, err := rnet.Listen("tcp", address)
		requireAsNet(t, "tcp", want, err)
	})
}

func TestBadOptionsNameTheirField(t *testing.T) {
	address := listen(t, rnet.ListenConfig{}, "tcp", "127.0.0.1:0").Addr().String()
	for _, network := range []string{"tcp", "shm", "rdma"} {
		for field, d := range map[string]rnet.Dialer{
			"Transports":         {Transports: []rnet.Transport{9}},
			"Port":               {Port: 256},
			"ReadBuffer":         {ReadBuffer: -1},
			"WriteBuffer":        {WriteBuffer: -1},
			"SpinTime":           {SpinTime: time.Second},
			"PreferSubnet":       {PreferSubnet: netip.PrefixFrom(netip.IPv4Unspecified(), 33)},
			"AckTimeout":         {AckTimeout: -1},
			"NegotiationTimeout": {NegotiationTimeout: -1},
		} {
			_, err := d.Dial(network, address)
			assert.IsType(t, (*net.OpError)(nil), err)
			assert.ErrorContains(t, err, field)
		}
		for field, lc := range map[string]rnet.ListenConfig{
			"Transports":       {Transports: []rnet.Transport{9}},
			"Port":             {Port: -1},
			"ReadBuffer":       {ReadBuffer: -1},
			"WriteBuffer":      {WriteBuffer: -1},
			"Backlog":          {Backlog: -1},
			"AckTimeout":       {AckTimeout: -1},
			"HandshakeTimeout": {HandshakeTimeout: -1},
		} {
			_, err := lc.Listen(t.Context(), network, "127.0.0.1:0")
			assert.IsType(t, (*net.OpError)(nil), err)
			assert.ErrorContains(t, err, field)
		}
	}
}

func TestContradictoryRestrictions(t *testing.T) {
	t.Setenv("RNET_TRANSPORTS", "tcp,quic")
	_, err := rnet.Listen("tcp", "127.0.0.1:0")
	require.ErrorContains(t, err, `RNET_TRANSPORTS: "quic" is not tcp, shm or rdma`)

	t.Setenv("RNET_TRANSPORTS", "tcp")
	_, err = rnet.Listen("shm", "127.0.0.1:0")
	require.ErrorContains(t, err, "shm is excluded by RNET_TRANSPORTS")
	_, err = (&rnet.ListenConfig{Transports: []rnet.Transport{rnet.SHM}}).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.ErrorContains(t, err, "no transport in common")
}

func TestOtherNetworksGoToNet(t *testing.T) {
	server, err := net.ListenPacket("udp", "127.0.0.1:0")
	closing(t, server, err)
	conn, err := rnet.DialTimeout("udp", server.LocalAddr().String(), patience)
	assert.IsType(t, (*net.UDPConn)(nil), closing(t, conn, err))
	assert.Equal(t, rnet.TCP, rnet.TransportOf(conn))
	assert.NoError(t, rnet.FallbackReason(conn))
}
