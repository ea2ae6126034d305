//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"math"
	"net/netip"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore/internal/abi"
)

func TestTimersRoundUp(t *testing.T) {
	for timeout, code := range map[time.Duration]uint8{
		0: 0, 1: 1, 8192: 1, 8193: 2, 4096 << 14: 14, 4096<<14 + 1: 15, math.MaxInt64: 31,
	} {
		assert.Equal(t, code, ackTimeoutCode(timeout), timeout)
	}
	for delay, code := range map[time.Duration]uint8{
		0: 0, 1: 1, 640 * time.Microsecond: 12, time.Millisecond: 14, 491520 * time.Microsecond: 31, time.Second: 0,
	} {
		assert.Equal(t, code, rnrDelayCode(delay), delay)
	}
}

func TestInlineSizesDescendToZero(t *testing.T) {
	var sizes []uint32
	for size := uint32(220); size > 0; size = lowerInline(size) {
		sizes = append(sizes, size)
	}
	assert.Equal(t, []uint32{220, 128, 64, 32, 16}, sizes)
}

func TestAccessFlagsAreTheLibrarys(t *testing.T) {
	for access, flag := range map[ibv.Access]uint32{
		ibv.AccessLocalWrite: abi.IBV_ACCESS_LOCAL_WRITE, ibv.AccessRemoteWrite: abi.IBV_ACCESS_REMOTE_WRITE,
		ibv.AccessRemoteRead: abi.IBV_ACCESS_REMOTE_READ, ibv.AccessRemoteAtomic: abi.IBV_ACCESS_REMOTE_ATOMIC, 0xf0: 0,
	} {
		assert.Equal(t, flag, accessFlags(access))
	}
}

func TestMTUCodes(t *testing.T) {
	code, err := mtuCode(4096)
	require.NoError(t, err)
	assert.EqualValues(t, abi.IBV_MTU_4096, code)
	_, err = mtuCode(1500)
	require.ErrorIs(t, err, syscall.EINVAL)
}

func TestSockaddrIsTheKernels(t *testing.T) {
	v4 := netip.MustParseAddrPort("192.0.2.1:258")
	raw, err := toSockaddr(v4)
	require.NoError(t, err)
	assert.Equal(t, unix.RawSockaddrInet4{Family: unix.AF_INET, Port: 0x0201, Addr: v4.Addr().As4()},
		*(*unix.RawSockaddrInet4)(unsafe.Pointer(raw)))
	assert.Equal(t, v4, fromSockaddr(raw))

	v6 := netip.MustParseAddrPort("[fe80::1%77777]:258")
	raw, err = toSockaddr(v6)
	require.NoError(t, err)
	assert.Equal(t, unix.RawSockaddrInet6{Family: unix.AF_INET6, Port: 0x0201, Addr: v6.Addr().As16(), Scope_id: 77777},
		*(*unix.RawSockaddrInet6)(unsafe.Pointer(raw)))
	assert.Equal(t, v6, zoned(fromSockaddr(raw), "77777"))

	_, err = toSockaddr(netip.MustParseAddrPort("[fe80::1]:1"))
	require.ErrorContains(t, err, "needs a zone")
	_, err = toSockaddr(netip.MustParseAddrPort("[fe80::1%absent]:1"))
	require.ErrorIs(t, err, syscall.ENODEV)
}

func TestOnlyThisHostCountsAsLocal(t *testing.T) {
	own := hostAddrs{netip.MustParseAddr("192.0.2.1")}
	ourGID, otherGID := [16]byte{0xfe, 0x80, 15: 1}, [16]byte{0xfe, 0x80, 15: 2}
	for _, c := range []struct {
		source    string
		gid       [16]byte
		transport int32
		local     bool
	}{
		{source: "192.0.2.1:9", gid: ourGID, local: true},
		{source: "192.0.2.1:9", gid: own[0].As16(), local: true},
		{source: "192.0.2.1:9", gid: otherGID},
		{source: "192.0.2.2:9", gid: ourGID},
		{source: "127.0.0.1:9", gid: otherGID},
		{source: "192.0.2.1:9", transport: abi.IBV_TRANSPORT_IWARP, local: true},
		{source: "192.0.2.2:9", transport: abi.IBV_TRANSPORT_IWARP},
	} {
		source, err := toSockaddr(netip.MustParseAddrPort(c.source))
		require.NoError(t, err)
		request := &abi.ID{
			Verbs:  &abi.Context{Device: &abi.Device{Transport: c.transport}},
			Remote: *source, LocalGID: ourGID, RemoteGID: c.gid,
		}
		assert.Equal(t, c.local, own.sent(request), "%+v", c)
	}
}

func TestResolutionErrors(t *testing.T) {
	for cause, want := range map[error]error{syscall.ETIMEDOUT: syscall.EHOSTUNREACH, syscall.ENODEV: syscall.ENETUNREACH} {
		err := stepError("address resolution", cause)
		require.ErrorIs(t, err, ibv.ErrNoRoute)
		require.ErrorIs(t, err, want)
		require.NotErrorIs(t, err, syscall.ETIMEDOUT)
	}
	require.NotErrorIs(t, stepError("address resolution", syscall.EMFILE), ibv.ErrNoRoute)
}
