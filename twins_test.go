package rnet_test

import (
	"context"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet"
)

// This fails when a release of Go adds a field or a method.
func TestOptionsHaveAllThatTheirTwinsHave(t *testing.T) {
	deprecated := []string{"Cancel"}
	for ours, theirs := range map[any]any{new(rnet.Dialer): new(net.Dialer), new(rnet.ListenConfig): new(net.ListenConfig)} {
		ours, theirs := reflect.ValueOf(ours), reflect.ValueOf(theirs)
		for want := range theirs.Type().Elem().Fields() {
			if want.IsExported() && !slices.Contains(deprecated, want.Name) {
				got, _ := ours.Type().Elem().FieldByName(want.Name)
				assert.Equal(t, want.Type, got.Type, "field %s of %v", want.Name, ours.Type())
			}
		}
		for method, want := range theirs.Methods() {
			if got := ours.MethodByName(method.Name); assert.True(t, got.IsValid(), "%v lacks %s", ours.Type(), method.Name) {
				assert.Equal(t, want.Type(), got.Type(), "method %s of %v", method.Name, ours.Type())
			}
		}
	}
}

func TestMultipathTCPDefaultsAsInNet(t *testing.T) {
	for _, setting := range []string{"", "multipathtcp=0", "multipathtcp=1"} {
		t.Setenv("GODEBUG", setting)
		var d rnet.Dialer
		var lc rnet.ListenConfig
		assert.Equal(t, new(net.Dialer).MultipathTCP(), d.MultipathTCP())
		assert.Equal(t, new(net.ListenConfig).MultipathTCP(), lc.MultipathTCP())
		for _, use := range []bool{true, false} {
			d.SetMultipathTCP(use)
			lc.SetMultipathTCP(use)
			assert.Equal(t, use, d.MultipathTCP())
			assert.Equal(t, use, lc.MultipathTCP())
		}
	}
}

func TestPacketsGoToNetWithTheOptions(t *testing.T) {
	var seen []string
	control := func(network, _ string, _ syscall.RawConn) error {
		seen = append(seen, network)
		return nil
	}
	server, err := (&rnet.ListenConfig{Control: control}).ListenPacket(t.Context(), "udp", "127.0.0.1:0")
	require.NoError(t, err)
	defer server.Close()
	addr := server.LocalAddr().(*net.UDPAddr).AddrPort()
	client, err := (&rnet.Dialer{Control: control}).DialUDP(t.Context(), "udp", netip.AddrPort{}, addr)
	require.NoError(t, err)
	defer client.Close()
	assert.Equal(t, server.LocalAddr().String(), client.RemoteAddr().String())
	assert.Equal(t, []string{"udp4", "udp4"}, seen)
}

func TestDialTCPStaysOnTCPAndSaysWhy(t *testing.T) {
	ln, err := rnet.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	dial := func(ctx context.Context, d rnet.Dialer, network string) (*net.TCPConn, error) {
		return d.DialTCP(ctx, network, netip.AddrPort{}, ln.Addr().(*net.TCPAddr).AddrPort())
	}
	conn, err := dial(t.Context(), rnet.Dialer{}, "tcp")
	require.NoError(t, err)
	defer conn.Close()
	assert.ErrorContains(t, rnet.FallbackReason(conn), "*net.TCPConn")

	_, err = dial(t.Context(), rnet.Dialer{Transports: []rnet.Transport{rnet.SHM}}, "tcp")
	assert.ErrorAs(t, err, new(*rnet.FallbackError))
	_, err = dial(t.Context(), rnet.Dialer{}, "shm")
	assert.ErrorAs(t, err, new(net.UnknownNetworkError))
	_, err = dial(t.Context(), rnet.Dialer{Timeout: -1}, "tcp")
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}
