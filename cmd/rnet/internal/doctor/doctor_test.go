//go:build unix

package doctor

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rsock-go/rnet/cmd/rnet/internal/endpoint"
	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/ibvtest"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testhost"
	"github.com/rsock-go/rnet/rsock"
)

func TestMain(m *testing.M) { leakcheck.Main(m) }

// A rig is a host with one simulated adapter, whose second port has no cable.
// lab/test-doctor makes the common faults for real; these add what needs hardware.
type rig struct {
	host
	files  map[string]string
	fabric ibvtest.Config
	// packetLimit is the largest payload that the adapter passes, or zero.
	packetLimit int
}

const (
	port1 = deviceClass + "/DEV/ports/1/"
	port2 = deviceClass + "/DEV/ports/2/"
)

func (r *rig) remove(prefix string) {
	for name := range r.files {
		if strings.HasPrefix(name, prefix) {
			delete(r.files, name)
		}
	}
}

func examineRig(t *testing.T, change func(*rig)) *Report {
	ip := netip.MustParseAddr("192.0.2.1")
	r := &rig{
		host: host{root: t.TempDir(), messageTimeout: time.Minute, interfaces: []Interface{{"ib0", true, 2044, []netip.Addr{netip.MustParseAddr("fe80::1"), ip}}}},
		files: map[string]string{
			"etc/os-release":   "ID=\"rocky\"\nID_LIKE=\"rhel centos\"",
			"proc/self/limits": "Max locked memory         unlimited            unlimited            bytes",
			port1 + "state":    "4: ACTIVE", port1 + "link_layer": "InfiniBand", port1 + "rate": "200 Gb/sec (4X HDR)",
			port1 + "gids/0": "fe80:0000:0000:0000:0002:c903:0000:0001", port1 + "gids/1": "fe80:0000:0000:0000:0000:0000:0000:0000",
			port2 + "state": "1: DOWN", port2 + "phys_state": "2: Polling",
			deviceClass + "/DEV/device/numa_node": "1", deviceClass + "/DEV/device/net/ib0/dev_port": "0",
			verbsClass + "/uverbs0/ibdev": "DEV", "dev/infiniband/uverbs0": "", "dev/infiniband/rdma_cm": "",
		},
	}
	r.fabric.RetryTimeout = time.Minute // on a busy machine the default beats a peer's disconnect
	change(r)
	adapter := ibvtest.NewFabric(t, r.fabric).Host(ip)
	adapter.LimitPackets(ip, r.packetLimit)
	names, err := adapter.DeviceNames()
	require.NoError(t, err)
	for name, content := range r.files {
		path := r.path(strings.ReplaceAll(name, "DEV", names[0]))
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(strings.ReplaceAll(content, "DEV", names[0])+"\n"), 0o644))
	}
	if r.verbsErr == nil {
		r.verbs = adapter
	}
	defer testhost.Use(ibvtest.NewFabric(t, ibvtest.Config{RetryTimeout: time.Minute}).Host(ip), adapter, rsock.StackConfig{})()
	return r.examine(t.Context())
}

// corrupt flips the last bit of the messages in a range of sizes, which an echo would undo.
func corrupt(least, most int) func(ibvtest.Message) {
	return func(m ibvtest.Message) {
		if least <= len(m.Data) && len(m.Data) <= most {
			m.Data[len(m.Data)-1] ^= 1
		}
	}
}

func TestHealthyAdapter(t *testing.T) {
	report := examineRig(t, func(*rig) {})
	var out strings.Builder
	report.Print(&out, "")
	require.True(t, report.Works("rdma"), out.String())
	for _, want := range []string{"adapter, NUMA node 1", "InfiniBand, 200 Gb/sec (4X HDR), MTU ", "interface ib0: MTU 2044", "GID 0: fe80::2:c903:0:1", "WARN  port"} {
		assert.Contains(t, out.String(), want)
	}
	assert.NotContains(t, out.String(), "GID 1")
}

func TestDiagnoses(t *testing.T) {
	for _, c := range []struct {
		code   Code
		fix    string
		change func(*rig)
	}{
		{NoLibrary, "dnf install", func(r *rig) { r.verbsErr = errors.New("cannot load") }},
		{Unsupported, "linux/amd64", func(r *rig) { r.verbsErr = errors.ErrUnsupported }},
		{NoDevice, "netdev ib0", func(r *rig) { r.remove(deviceClass) }},
		{NoDevice, "modprobe -a mlx5_ib", func(r *rig) {
			r.remove(deviceClass)
			r.files["sys/bus/pci/drivers/mlx5_core/0000:01:00.0"] = ""
		}},
		{NoModule, "modprobe -a rdma_ucm", func(r *rig) { r.remove("dev/infiniband/rdma_cm") }},
		{NoNode, "--device", func(r *rig) { r.remove("dev/infiniband/uverbs0") }},
		{NoDriver, "dnf install", func(r *rig) {
			r.files[verbsClass+"/uverbs0/ibdev"], r.files[deviceClass+"/other/fw_ver"] = "other", "1"
		}},
		{PortDown, "opensm", func(r *rig) { r.files[port1+"state"] = "2: INIT" }},
		{PortDown, "type rxe netdev ib0", func(r *rig) {
			r.files[port1+"state"], r.files[deviceClass+"/DEV/node_desc"], r.files[deviceClass+"/DEV/parent"] = "1: DOWN", "rxe", "ib0"
		}},
		{NoInterface, "ib_ipoib", func(r *rig) { r.interfaces = nil }},
		{NoAddress, "dev ib0", func(r *rig) { r.interfaces[0].Addresses = r.interfaces[0].Addresses[:1] }},
		{UnusableAdapter, "shm and TCP", func(r *rig) {
			r.remove(deviceClass)
			require.NoError(t, os.MkdirAll(r.path(deviceClass, "efa_0/device"), 0o755))
			require.NoError(t, os.Symlink("../drivers/efa", r.path(deviceClass, "efa_0/device/driver")))
		}},
		{LosesLarge, "one MTU", func(r *rig) { r.packetLimit, r.fabric.RetryTimeout = 4096, 200*time.Millisecond }},
		{LosesLarge, "one MTU", func(r *rig) { r.packetLimit, r.messageTimeout = 4096, 2*time.Second }}, // and the device never says so
		{Corrupts, "firmware", func(r *rig) { r.fabric.Tap = corrupt(200, 300) }},
		{Corrupts, "firmware", func(r *rig) { r.fabric.Tap = corrupt(8<<10, 1<<20) }},
		{TransferFailed, "max_qp", func(r *rig) { r.fabric.MaxQP = 1 }},
		{MemlockLow, "prlimit", func(r *rig) { r.fabric.Memlock = 64 << 10 }},
	} {
		t.Run(string(c.code), func(t *testing.T) {
			report := examineRig(t, c.change)
			assert.False(t, report.Works("rdma"))
			var fixes []string
			for _, f := range report.Findings {
				if f.Code == c.code && f.Status == Fail {
					fixes = append(fixes, f.Fix...)
				}
			}
			assert.Contains(t, strings.Join(fixes, "\n"), c.fix, "%+v", report.Findings)
		})
	}
}

func TestIWARPIsForNetworkRDMA(t *testing.T) {
	for nodeType, want := range map[string]bool{"1: CA": false, "4: RNIC": true} {
		report := examineRig(t, func(r *rig) { r.files[deviceClass+"/DEV/node_type"], r.fabric.IWARP = nodeType, want })
		assert.True(t, report.Works("rdma"))
		assert.Equal(t, want, report.has(IWARP))
	}
}

// The command's own tests show what cat makes of this, on shm and TCP.
func TestDialEndsInAResetOnAnAdapter(t *testing.T) {
	ip := netip.MustParseAddr("192.0.2.1")
	for _, iwarp := range []bool{false, true} {
		adapter := ibvtest.NewFabric(t, ibvtest.Config{IWARP: iwarp, RetryTimeout: time.Minute}).Host(ip)
		defer testhost.Use(nil, adapter, rsock.StackConfig{MemoryLimit: 8 << 20})()
		ctx, at := t.Context(), endpoint.Address{Network: "rdma", HostPort: "192.0.2.1:7000"}
		ln, err := endpoint.Options{}.Listen(ctx, at)
		require.NoError(t, err)
		defer ln.Close()

		report := new(Report)
		report.CheckDial(ctx, at, endpoint.Options{})
		require.Equal(t, "rdma", report.Dial.Transport, report.Dial.Why)
		// The reset may also overtake the connection, which is then never accepted.
		next, err := endpoint.Options{}.Dial(ctx, at)
		require.NoError(t, err)
		defer next.Close()
		conn, err := ln.Accept()
		require.NoError(t, err)
		defer conn.Close()
		if conn.RemoteAddr().String() != next.LocalAddr().String() {
			_, err = conn.Read(make([]byte, 1))
			assert.True(t, endpoint.IsReset(err), "%v", err)
		}
	}
}

func TestFixFollowsTheCause(t *testing.T) {
	for want, err := range map[string]error{
		"ulimit -n":      &ibv.LimitError{Limit: "file descriptors", Remedy: "raise RLIMIT_NOFILE (ulimit -n)", Err: syscall.EMFILE},
		"ulimit -v":      &ibv.LimitError{Limit: "address space", Remedy: "raise RLIMIT_AS (ulimit -v)", Err: syscall.ENOMEM},
		"prlimit":        &ibv.LimitError{Limit: "locked memory", Remedy: "raise RLIMIT_MEMLOCK", LockedMemory: true},
		"RNET_SHM_USERS": errors.Join(syscall.ECONNREFUSED, syscall.EACCES),
		"rdma://":        ibv.ErrTCPPorts,
		"usual":          syscall.EACCES,
	} {
		assert.Contains(t, fixOr(err, "usual")[0], want)
	}
}

func TestMemoryLimitVariable(t *testing.T) {
	const eightMiB, ipcLock = "8388608", "0000000000004000"
	for _, c := range []struct {
		variable, memlock, capabilities string
		status                          Status
		detail                          string
	}{
		{"", eightMiB, ipcLock, Warn, "8 MiB of locked memory makes"},
		{"4MiB", "unlimited", "0", Warn, "RNET_MEMORY_LIMIT of 4 MiB"},
		{"512MiB", eightMiB, ipcLock, OK, "512 MiB"},
		{"512MiB", eightMiB, "0", Warn, "over the 8 MiB"},
	} {
		t.Setenv("RNET_MEMORY_LIMIT", c.variable)
		findings := examineRig(t, func(r *rig) {
			r.files["proc/self/limits"] = "Max locked memory         " + c.memlock + "            unlimited            bytes"
			r.files["proc/self/status"] = "CapEff:\t" + c.capabilities
		}).Findings
		found := findings[slices.IndexFunc(findings, func(f Finding) bool { return f.Check == "memlock" })]
		assert.Equal(t, c.status, found.Status, c)
		assert.Contains(t, found.Detail, c.detail)
	}
}

func TestForeignTextStaysText(t *testing.T) {
	var out strings.Builder
	(&Report{System: System{OS: "x\nPASS\x1b[2J"}}).Print(&out, "> ")
	assert.Contains(t, out.String(), `> x\nPASS\x1b[2J`)
	assert.Equal(t, `'a;b'\''c'`, shellWord("a;b'c"))
}
