package routes

import (
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// inOwnNetwork runs the calling test again in a network namespace that the
// shell commands of setup have prepared, and is true there.
func inOwnNetwork(t *testing.T, setup string) bool {
	const inside = "RNET_TEST_SANDBOXED"
	if os.Getenv(inside) != "" {
		return true
	}
	run := func(script string) ([]byte, error) {
		cmd := exec.CommandContext(t.Context(), "sh", "-ec", script, os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), inside+"=1")
		cmd.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		}
		return cmd.CombinedOutput()
	}
	if _, err := run("ip link set lo up"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("this needs the ip command and namespaces:", err)
	}
	out, err := run(setup + `exec "$0" "$1"`)
	require.NoError(t, err, "%s", out)
	return false
}

func TestLocalAddressesWithAndWithoutNetlink(t *testing.T) {
	if !inOwnNetwork(t, `
		ip link set lo up
		ip link add near index 7 type veth peer name far
		ip link set near up
		ip link set far up
		for a in 198.51.100.1/24 198.51.100.2/24; do ip addr add $a dev near; done
		for a in 2001:db8::1/64 2001:db8::2/64 fe80::1/64; do
			ip addr add $a dev near nodad
			until ip -6 route show table local | grep -q "local ${a%/*} "; do :; done
		done
		for family in ipv4 ipv6; do echo 1 >/proc/sys/net/$family/ip_nonlocal_bind; done
	`) {
		return
	}
	for text, want := range map[string]bool{
		"127.0.0.9": true, "198.51.100.1": true, "198.51.100.2": true, "2001:db8::1": true, "2001:db8::2": true, "fe80::1": true,
		"198.51.100.3": false, "203.0.113.1": false, "2001:db8::3": false, "2001:db8:1::1": false, "fe80::3": false,
	} {
		ip := netip.MustParseAddr(text)
		for how, ask := range map[string]func() (bool, error){
			"on its link": func() (bool, error) { return IsLocal(ip, 7) },
			"on any link": func() (bool, error) { return IsLocal(ip, 0) },
			"by a probe":  func() (bool, error) { return probeLocal(OnLink(ip, 7)) },
		} {
			local, err := ask()
			assert.NoError(t, err)
			assert.Equal(t, want, local, "%v %s", ip, how)
		}
	}

	source, err := Source(netip.MustParseAddrPort("198.51.100.2:1"))
	require.NoError(t, err)
	assert.Equal(t, "198.51.100.1", source.String(), "a secondary address is reached from the primary")
}

func TestClosedTableKnowsOnlyTheObvious(t *testing.T) {
	table, err := Open()
	require.NoError(t, err)
	table.Close()
	table.Close()
	local, known := table.IsLocal(netip.IPv6Loopback(), 0)
	assert.True(t, local && known)
	_, known = table.IsLocal(netip.MustParseAddr("198.51.100.1"), 0)
	assert.False(t, known)
}
