package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/cmd/rnet/internal/doctor"
)

const (
	onOwnHostVariable = "RNET_TEST_OWN_HOST"
	// commandPath is where every user of a test's host may run the command.
	commandPath = "/run/bin/rnet"
)

// onOwnHost runs the calling test again in namespaces that stand for a host, with
// a bridge at 10.9.0.1 and an empty /run. It returns true there. All processes
// end with it.
func onOwnHost(t *testing.T, needsUsers bool) bool {
	if os.Getenv(onOwnHostVariable) != "" {
		self, err := os.Executable()
		require.NoError(t, err)
		require.NoError(t, unix.Mount("proc", "/proc", "proc", 0, ""))
		shell(t, nil, `mount -t tmpfs -o mode=755 none /run; mkdir -m 755 /run/bin; touch `+commandPath+`; mount --bind '`+self+`' `+commandPath+`
			ip link set lo up; ip link add br0 up type bridge; ip address add 10.9.0.1/24 dev br0`)
		return true
	}
	t.Parallel()
	attr := &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWPID, Unshareflags: unix.CLONE_NEWNS, Pdeathsig: unix.SIGKILL}
	if os.Geteuid() != 0 {
		if needsUsers {
			t.Skip("only root can start processes of other users")
		}
		attr.Cloneflags |= unix.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	probe := exec.Command("sh", "-c", "mount -t proc proc /proc && ip link add br0 type bridge && nft list ruleset")
	probe.SysProcAttr = attr
	if out, err := probe.CombinedOutput(); err != nil && os.Getenv("CI") != "true" {
		t.Skipf("this needs ip, nft and namespaces: %v %s", err, out)
	}
	p := program(t, "/proc/self/exe", "-test.v", "-test.run=^"+t.Name()+"$")
	p.Env, p.SysProcAttr = append(os.Environ(), onOwnHostVariable+"=1", "GORACE=atexit_sleep_ms=0"), attr
	require.Contains(t, p.exits(0).stdout.String(), "--- PASS: "+t.Name()+" (")
	t.Log(p.stdout.String())
	return false
}

// A place is the start of a command line that runs the rest somewhere else, or as somebody else.
type place []string

func asUser(uid int) place {
	return strings.Fields(fmt.Sprintf("setpriv --reuid %d --regid %[1]d --clear-groups", uid))
}

// ownProcesses hides the host's processes, as a container does.
var ownProcesses = place{"unshare", "--pid", "--kill-child", "--mount-proc"}

func (p place) and(more ...string) place { return slices.Concat(p, more) }

// script prepares a shell that has the command as rnet. It is root, or needs no sudo.
func (p place) script(t *testing.T, text string) *process {
	argv := p.and("sh", "-ec", `sudo() { "$@"; }`+"\n"+text)
	sh := program(t, argv[0], argv[1:]...)
	sh.Env = append(rnetCommand(t).Env, "PATH=/run/bin:"+os.Getenv("PATH"))
	return sh
}

func shell(t *testing.T, in place, text string) {
	t.Helper()
	in.script(t, text).exits(0)
}

// newNetwork returns a new network namespace, and the id of a process in it.
func newNetwork(t *testing.T) (place, string) {
	holder := place{"unshare", "--net"}.script(t, "ip link set lo up; echo ready; exec sleep 1000").start()
	holder.stdout.await(t, "ready")
	pid := strconv.Itoa(holder.Process.Pid)
	return place{"nsenter", "-t", pid, "-n"}, pid
}

// newContainer returns a network namespace on the bridge, with the address 10.9.0.n.
func newContainer(t *testing.T, n int) place {
	in, pid := newNetwork(t)
	shell(t, nil, fmt.Sprintf("ip link add veth%d up master br0 type veth peer name eth0 netns %s", n, pid))
	shell(t, in, fmt.Sprintf("ip link set eth0 up; ip address add 10.9.0.%d/24 dev eth0; ip route add default via 10.9.0.1", n))
	return in
}

// serve starts a server after some commands.
func (p place) serve(t *testing.T, first, address string) *process {
	server := p.script(t, first+"\nexec rnet perf -listen "+address).start()
	server.address()
	return server
}

func stop(server *process) {
	_ = server.signal(os.Kill).Wait()
}

// A diagnosis is a dial's transport, and what the doctor says of its server.
type diagnosis struct {
	doctor.Finding
	transport string
	report    doctor.Report
}

func (p place) diagnose(t *testing.T, first, command string) (d diagnosis) {
	t.Helper()
	run := p.script(t, first+"\nexec "+strings.Replace(command, "rnet doctor", "rnet doctor -json", 1)).start()
	_ = run.Wait()
	require.NotEmpty(t, run.stdout.String(), run.stderr.String())
	d.report = decode[doctor.Report](run)
	if d.report.Dial != nil {
		d.transport = d.report.Dial.Transport
	}
	for _, f := range d.report.Findings {
		if f.Check == "server" || f.Code == doctor.SharedFolder && d.Code == "" {
			d.Finding = f
		}
		if f.Check == "server" || f.Check == "dial" || f.Code == doctor.SharedFolder {
			t.Logf("%s: %s\n%s", command, f.Detail, strings.Join(f.Fix, "\n"))
		}
	}
	return d
}

// fix returns the one printed fix that has a text.
func (d diagnosis) fix(t *testing.T, text string) string {
	t.Helper()
	found := slices.DeleteFunc(slices.Clone(d.Fix), func(fix string) bool { return !strings.Contains(fix, text) })
	require.Len(t, found, 1, "%q in %q", text, d.Fix)
	return found[0]
}

func (d diagnosis) is(t *testing.T, code doctor.Code, texts ...string) diagnosis {
	t.Helper()
	require.Equal(t, code, d.Code, "%+v", d.report.Findings)
	for _, text := range texts {
		assert.Contains(t, d.Detail, text)
	}
	return d
}

func (d diagnosis) getsSHM(t *testing.T) {
	t.Helper()
	assert.Equal(t, "shm", d.transport, "%+v", d.report.Dial)
	assert.NotEqual(t, "server", d.Check, d.Detail)
}

func processOf(server *process) string { return fmt.Sprintf(`process %d "rnet"`, server.Process.Pid) }

func TestDoctorFindsAContainer(t *testing.T) {
	if !onOwnHost(t, false) {
		return
	}
	const dial = "rnet doctor 10.9.0.2:7000"
	var host place
	// Another namespace has the same address and port, and comes first in /proc.
	twin, _ := newNetwork(t)
	twin.serve(t, "ip address add 10.9.0.2/32 dev lo", "10.9.0.2:7000")
	container := newContainer(t, 2)
	server := container.serve(t, "", ":7000")
	d := host.diagnose(t, "", dial).is(t, doctor.OtherNamespace, "on this host, in another network namespace", processOf(server))
	assert.Equal(t, "tcp", d.transport)
	assert.NotContains(t, d.Detail, "does not listen on shm")
	host.diagnose(t, "", dial+" -transports tcp").is(t, "")
	for _, bare := range []string{dial + " -transports shm", "rnet doctor shm://10.9.0.2:7000"} {
		assert.Contains(t, host.diagnose(t, "", bare).is(t, doctor.MaybeThisHost, "bridge br0").Fix[0], dial+" ")
	}

	shell(t, host, d.fix(t, "mkdir"))
	export := d.fix(t, "at both ends")
	assert.Contains(t, host.diagnose(t, export, dial).is(t, doctor.OtherNamespace).fix(t, "at the server"), "=/run/rnet ")
	stop(server)
	server = container.serve(t, export, ":7000")
	host.diagnose(t, export, dial).getsSHM(t)
	for _, first := range []string{"", "export RNET_SHM_DIR=/run/bin"} {
		host.diagnose(t, host.diagnose(t, first, dial).is(t, doctor.OtherNamespace, "this end does not").fix(t, "# here"), dial).getsSHM(t)
	}

	stop(server)
	container.and("unshare", "--mount").serve(t, export+"\nmount -t tmpfs none /run/rnet", ":7000")
	host.diagnose(t, export, dial).is(t, doctor.OtherNamespace, "this end has another")
	container.serve(t, "export RNET_TRANSPORTS=tcp; ip address add fd09::2/64 dev eth0 nodad", "[fd09::2]:7001")
	host.diagnose(t, "ip address add fd09::1/64 dev br0 nodad", "rnet doctor [fd09::2]:7001").is(t, doctor.OtherNamespace, "does not listen on shm")
}

func TestDoctorFindsAServerBehindANAT(t *testing.T) {
	if !onOwnHost(t, false) {
		return
	}
	var host place
	container := newContainer(t, 2)
	server := container.serve(t, "", ":7000")
	shell(t, host, `echo 1 >/proc/sys/net/ipv4/conf/br0/route_localnet; nft 'table ip nat {
		chain out { type nat hook output priority -100; tcp dport 8000 dnat to 10.9.0.2:7000; }
		chain post { type nat hook postrouting priority 100; ip saddr 127.0.0.0/8 oifname br0 masquerade; }; }'`)
	var d diagnosis
	for _, published := range []string{"10.9.0.1:8000", "127.0.0.1:8000", "10.9.0.2:8000"} {
		d = host.diagnose(t, "", "rnet doctor "+published).is(t, doctor.BehindNAT, "at 10.9.0.2:7000 in another", processOf(server), "from "+published)
	}
	shell(t, host, d.fix(t, "mkdir"))
	export := d.fix(t, "at both ends")
	stop(server)
	container.serve(t, export, ":7000")
	host.diagnose(t, export, d.fix(t, "rnet doctor")).getsSHM(t)
	assert.Equal(t, []string{d.fix(t, "rnet doctor")}, host.diagnose(t, export, "rnet doctor 10.9.0.1:8000").is(t, doctor.BehindNAT).Fix)
	ownProcesses.diagnose(t, export, "rnet doctor 10.9.0.1:8000").is(t, doctor.MaybeThisHost, "names 10.9.0.2:7000", "a NAT")

	shell(t, host, "ip address add 10.9.0.9/24 dev br0; nft add rule nat post ip saddr 10.9.0.1 oifname br0 snat to 10.9.0.9")
	host.diagnose(t, export, "rnet doctor 10.9.0.2:7000").is(t, doctor.BehindNAT, "from 10.9.0.1 to 10.9.0.9").fix(t, "snat")
	shell(t, host, "nft flush ruleset")

	// A listener of this process, and a shell with the name and flags of Docker's proxy, stand for that.
	relay := listenTCP(t).Addr().String()
	host.diagnose(t, "", "rnet doctor "+relay).is(t, "")
	host.script(t, `cp /bin/sh /run/bin/docker-proxy; mkfifo /run/never; exec docker-proxy -c 'echo ready; read x </run/never' proxy `+
		"-proto tcp -host-ip 0.0.0.0 -host-port "+strings.TrimPrefix(relay, "127.0.0.1:")+" -container-ip 10.9.0.2 -container-port 7000").start().stdout.await(t, "ready")
	d = host.diagnose(t, export, "rnet doctor "+relay).is(t, doctor.BehindNAT, "published port", "10.9.0.2:7000")
	host.diagnose(t, export, d.fix(t, "rnet doctor")).getsSHM(t)
}

func TestDoctorInAContainerClaimsOnlyWhatItCanKnow(t *testing.T) {
	if !onOwnHost(t, false) {
		return
	}
	const dial = "rnet doctor 10.9.0.2:7000"
	neighbour, inside := newContainer(t, 2), newContainer(t, 3).and(ownProcesses...)
	server := neighbour.serve(t, "", ":7000")
	d := inside.diagnose(t, "", dial).is(t, doctor.MaybeThisHost, "may be", "veth eth0")
	ownProcesses.diagnose(t, "", dial).is(t, doctor.MaybeThisHost, "bridge br0")

	// A server beyond a router is out of view. A namespace in view has its address and port, and another
	// server there has a connection from the doctor's own address and port, as it would behind a NAT.
	shell(t, neighbour, "ip address add 10.8.0.2/32 dev lo")
	const onePort = "echo 40000 40000 >/proc/sys/net/ipv4/ip_local_port_range"
	const twin = `mkfifo /run/log /run/go; unshare --net sh -ec 'ip link set lo up; ip address add 10.8.0.2/32 dev lo; ip address add 10.9.0.3/32 dev lo
			rnet perf -listen 10.8.0.2:7000 & rnet perf -listen 10.9.0.3:7001 & read go </run/go
			` + onePort + `; exec bash -c "exec 5<>/dev/tcp/10.9.0.3/7001; echo open; exec sleep 1000"' >/run/log 2>&1 &
		exec 3</run/log; read listening <&3; read listening <&3; echo >/run/go; read open <&3; test "$open" = open
		` + onePort
	shell(t, inside, "ip route add 10.8.0.2 via 10.9.0.2")
	assert.Equal(t, "tcp", inside.diagnose(t, twin, "rnet doctor 10.8.0.2:7000").is(t, "").transport)
	shell(t, inside, "echo 32768 60999 >/proc/sys/net/ipv4/ip_local_port_range")

	// A bridge with another kind of port may lead to other hosts.
	shell(t, nil, "ip link add v0 type veth peer name v1; ip link add uplink link v0 master br0 type macvlan")
	ownProcesses.diagnose(t, "", dial).is(t, "")

	shell(t, nil, strings.Replace(d.fix(t, "mkdir"), "SERVER_UID", "0", 1))
	export := d.fix(t, "at both ends")
	stop(server)
	neighbour.serve(t, export, ":7000")
	inside.diagnose(t, export, dial).getsSHM(t)
}

func TestDoctorFindsAnotherLoopback(t *testing.T) {
	if !onOwnHost(t, false) {
		return
	}
	var host place
	container := newContainer(t, 2)
	server := container.serve(t, "", "127.0.0.1:7000")
	for _, address := range []string{"127.0.0.1:7000", "localhost:7000", ":7000", "0.0.0.0:7000", "10.9.0.2:7000"} {
		d := host.diagnose(t, "", "rnet doctor "+address).is(t, doctor.OtherLoopback, "127.0.0.1:7000 in another network namespace", processOf(server))
		assert.Empty(t, d.transport)
		d.fix(t, "listen on 10.9.0.2:7000")
		host.diagnose(t, "", strings.TrimPrefix(d.fix(t, "nsenter"), "sudo ")).getsSHM(t)
	}
	for _, unrelated := range []string{"127.0.0.1:7001", "10.9.0.1:7000"} {
		host.diagnose(t, "", "rnet doctor "+unrelated).is(t, "")
	}
	container.serve(t, "", ":7002")
	d := host.diagnose(t, "", "rnet doctor 127.0.0.1:7002").is(t, doctor.OtherLoopback)
	host.diagnose(t, "", d.fix(t, "rnet doctor 10.9.0.2:7002")).is(t, doctor.OtherNamespace)
}

func TestDoctorNamesAnotherUser(t *testing.T) {
	if !onOwnHost(t, true) {
		return
	}
	client, other := asUser(4001), asUser(1)
	for _, c := range []struct{ address, flags string }{{"127.0.0.1:7000", ""}, {"127.0.0.1:7001", " -transports shm"}, {"shm://127.0.0.1:7002", ""}} {
		dial := "rnet doctor " + c.address + c.flags
		server := other.serve(t, "", c.address)
		d := client.diagnose(t, "export RNET_SHM_USERS=77", dial).is(t, doctor.OtherUser, `user 1 "`, "this is user 4001")
		here, there := d.fix(t, "# here"), d.fix(t, "# at the server")
		assert.Contains(t, here, "RNET_SHM_USERS=77,1 ")
		assert.Equal(t, []string{there}, client.diagnose(t, here, dial).is(t, doctor.OtherUser).Fix)
		stop(server)
		other.serve(t, there, c.address)
		client.diagnose(t, here, dial).getsSHM(t)
	}

	// Root sees the server's process, and so whom it allows.
	var root place
	root.diagnose(t, "", "rnet doctor 127.0.0.1:7000").is(t, doctor.OtherUser).fix(t, "RNET_SHM_USERS=4001,0 ")
	mapped := place{"unshare", "--user", "--map-root-user"}
	mapped.diagnose(t, "", "rnet doctor 127.0.0.1:7000").is(t, doctor.OtherUser, "cannot name it")
	mapped.serve(t, "", "127.0.0.1:7003")
	other.diagnose(t, "", "rnet doctor 127.0.0.1:7003").is(t, doctor.OtherUser, `user 0 "root"`)
}

func TestDoctorOfOneUserFindsAContainerOfAnother(t *testing.T) {
	if !onOwnHost(t, true) {
		return
	}
	const dial = "rnet doctor 10.9.0.2:7000"
	client, container := asUser(4001), newContainer(t, 2).and(asUser(4002)...)
	server := container.serve(t, "", ":7000")
	d := client.diagnose(t, "", dial).is(t, doctor.OtherNamespace, "(user 4002)")
	shell(t, nil, d.fix(t, "mkdir"))
	export := d.fix(t, "at both ends")
	stop(server)
	container.serve(t, export, ":7000")
	client.diagnose(t, export, dial).is(t, doctor.SharedFolder, "can dial through it but not listen").getsSHM(t)
	asUser(4003).diagnose(t, export, dial).is(t, doctor.OtherNamespace, "This end cannot use its folder")
	shell(t, nil, "nft 'table ip nat { chain out { type nat hook output priority -100; tcp dport 8000 dnat to 10.9.0.2:7000; }; }'")
	d = client.diagnose(t, export, "rnet doctor 10.9.0.1:8000").is(t, doctor.BehindNAT, "folder lists its address")
	client.diagnose(t, export, d.Fix[0]).getsSHM(t)
	asUser(4003).diagnose(t, export, "rnet doctor").is(t, doctor.SharedFolder, "user 4003 may not read", "mode 750, owner 4002, group 4001")
	asUser(4003).diagnose(t, "export RNET_SHM_DIR=/run/rnet/inner", "rnet doctor").is(t, doctor.SharedFolder, "a folder above it")
}

func TestDoctorChecksTheSharedFolder(t *testing.T) {
	if !onOwnHost(t, false) {
		return
	}
	var host place
	check := func(path string) diagnosis { return host.diagnose(t, "export RNET_SHM_DIR='"+path+"'", "rnet doctor") }
	shell(t, host, check("/run/a b/c").is(t, doctor.SharedFolder, "missing").fix(t, "install"))
	check("/run/a b/c").is(t, "")
	shell(t, host, "mount -t tmpfs -o ro none '/run/a b'; mkfifo /run/fifo")
	check("/run/a b").is(t, doctor.SharedFolder, "read-only")
	check("/run/fifo").is(t, doctor.SharedFolder, "not a directory")
	check("/run/"+strings.Repeat("x", 300)).is(t, doctor.SharedFolder, "too long")
}
