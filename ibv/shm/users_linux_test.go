package shm

import (
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/ibv"
)

const (
	nobody              = defaultOverflowUser
	hiddenPeersVariable = "RNET_SHM_TEST_HIDDEN_PEERS"
)

func needSecondUser(t *testing.T) {
	if os.Geteuid() != 0 && !isAlone() {
		unavailable(t, "a second user needs root")
	}
}

func TestBothEndsCheckTheUser(t *testing.T) {
	needSecondUser(t)
	server := startChild(t, anyLoopback, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}})

	_, err := newProvider().Resolve(bounded(t), server.addr, ibv.DialOptions{})
	require.ErrorIs(t, err, syscall.EACCES)
	require.ErrorContains(t, err, "runs as user 65534")

	_, err = newOffice(t).dial(newProvider(nobody), anySource, server.addr)
	require.ErrorIs(t, err, syscall.EACCES)
	require.ErrorContains(t, err, "listener does not allow this user")
}

func TestUserIsCheckedWherePeersAreHidden(t *testing.T) {
	needSecondUser(t)
	if !alone(t, nil, hiddenPeersVariable+"=1") {
		return
	}
	r := newRig(t)
	r.carries()
	require.True(t, r.dialer.socket.passCred && r.server.socket.passCred)
	TestBothEndsCheckTheUser(t)
}

func TestUnmappedUsersAreNotTheSameUser(t *testing.T) {
	const serverVariable = "RNET_SHM_TEST_SERVER"
	needSecondUser(t)
	if !isAlone() {
		server := startChild(t, anyLoopback, mappedAs(nobody, 1001))
		alone(t, mappedAs(nobody, 1002), serverVariable+"="+server.addr.String())
		return
	}
	addr := netip.MustParseAddrPort(os.Getenv(serverVariable))
	for _, p := range []*Provider{newProvider(), newProvider(nobody)} {
		_, err := p.Resolve(bounded(t), addr, ibv.DialOptions{})
		require.ErrorIs(t, err, syscall.EACCES)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		require.ErrorContains(t, err, "user namespace does not map")
	}
	// The listener does not rely on the dialer's check.
	s, _, err := connect(addr)
	require.NoError(t, err)
	l := newLink(newProvider(), s, place{})
	defer l.releaseResources()
	require.ErrorIs(t, l.adopt(allVersions), syscall.EACCES)
}

func TestTrueNobodyIsAUser(t *testing.T) {
	needSecondUser(t)
	if ids := numbers(must(readProc("self/uid_map"))); len(ids) != 3 || ids[2] != 1<<32-1 {
		unavailable(t, "this user namespace does not map every user")
	}
	if alone(t, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}) {
		newRig(t).carries()
	}
}
