package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/cmd/rnet/internal/conns"
)

func connsOf(t *testing.T, processes string, flags ...string) *process {
	return rnetCommand(t, append([]string{"conns", "-timeout", hangGuard.String(), "-process", processes}, flags...)...)
}

func reportOf(t *testing.T, processes string, flags ...string) conns.Report {
	t.Helper()
	return decode[conns.Report](connsOf(t, processes, append(flags, "-json")...).exits(0))
}

// summaries has a line for each connection of a holder's kinds, with its end and what is known of it.
func summaries(report conns.Report, p *process, kinds ...string) (lines []string) {
	show := func(n *uint64) string {
		if n == nil {
			return "?"
		}
		return fmt.Sprint(*n)
	}
	for _, kind := range kinds {
		for _, c := range report.Conns {
			for end, addr := range map[string]string{"server": c.Local, "client": c.Remote} {
				if strings.HasSuffix(addr, ":"+p.port(kind)) {
					line := fmt.Sprintln(kind, end, c.Transport, c.Device, c.Reason, show(c.Written), show(c.Read), c.RecvQueue)
					lines = append(lines, strings.Join(strings.Fields(line), " "))
				}
			}
		}
	}
	return lines
}

var (
	everyKind = []string{"tcp", "shm", "plain-server", "plain-client"}
	everyConn = []string{
		"tcp client shm shm 1000 0 0", "tcp server shm shm 0 300 700",
		"shm client shm shm 1000 0 0", "shm server shm shm 0 300 700",
		"plain-server client tcp refused 1000 0 0", "plain-client server tcp unannounced 0 300 700",
	}
)

func (p *process) stop() {
	p.signal(syscall.SIGSTOP)
	require.NoError(p.t, unix.Waitid(unix.P_PID, p.Process.Pid, nil, unix.WSTOPPED, nil))
}

func TestConnsListsEveryKind(t *testing.T) {
	p := holder(t, everyKind...).holding()
	report := reportOf(t, p.pid())
	assert.ElementsMatch(t, everyConn, summaries(report, p, everyKind...))
	assert.Empty(t, report.Incomplete)
	require.Len(t, report.Conns, len(everyConn))
	for _, c := range report.Conns {
		assert.Equal(t, p.Process.Pid, c.PID)
		assert.Equal(t, os.Geteuid(), c.UID)
		assert.WithinDuration(t, time.Now(), c.Started, hangGuard)
		if c.Transport == "shm" {
			assert.Equal(t, []*int{&c.PID, &c.UID}, []*int{c.PeerPID, c.PeerUID})
		} else {
			assert.Nil(t, c.PeerUID)
		}
	}

	table := connsOf(t, p.pid()).exits(0)
	assert.Empty(t, table.stderr.String())
	assert.Regexp(t, `^PROCESS +PID +LOCAL +REMOTE +TRANSPORT +DEVICE +CARRIER +WRITTEN +READ +BY-TCP +SEND-Q +RECV-Q +MOVES +REASON\n`, table.stdout.String())
	assert.Regexp(t, p.pid()+` +127.0.0.1:`+p.port("shm")+` +\S+ +shm +shm +shm +0B +300B +0% +0 +700 +0 +-\n`, table.stdout.String())
	assert.Regexp(t, `\[::1\]:`+p.port("plain-client")+` +\S+ +tcp +- +tcp +0B +300B +100% +0 +700 +0 +unannounced \(shm: the client did not offer it`, table.stdout.String())
}

func TestConnsExplainsAClientThatHasOnlyFallbacks(t *testing.T) {
	p := holder(t, "plain-server").holding()
	report := reportOf(t, p.pid())
	require.Len(t, report.Conns, 1)
	assert.Contains(t, report.Conns[0].Why, "shm: no listener at 127.0.0.1:"+p.port("plain-server"))
	descriptors := program(t, "ls", "-l", "/proc/"+p.pid()+"/fd").exits(0)
	assert.NotContains(t, descriptors.stdout.String(), "memfd:", "nothing would close it")
}

func TestConnsCountsNoFINAsAByte(t *testing.T) {
	ln := listenTCP(t)
	client := rnetCommand(t, "cat", ln.Addr().String())
	input := client.openInput()
	client.start()
	server := acceptTCP(t, ln)
	send(t, input, "up")
	receive(t, server, "up")
	send(t, server, "down")
	require.NoError(t, server.CloseWrite())
	client.stdout.await(t, "down")
	report := reportOf(t, client.pid())
	require.Len(t, report.Conns, 1)
	c := report.Conns[0]
	assert.Equal(t, "CLOSE-WAIT 2 4 0", fmt.Sprint(c.TCPState, " ", *c.Written, *c.Read, c.RecvQueue))
}

func TestConnsLeavesOutAProgramThatIsSwitchedOff(t *testing.T) {
	p := holder(t, "tcp")
	p.Env = append(p.Env, "RNET_TRANSPORTS=tcp")
	assert.Empty(t, reportOf(t, p.holding().pid()).Conns)
	maps, err := os.ReadFile("/proc/" + p.pid() + "/maps")
	require.NoError(t, err)
	assert.NotContains(t, string(maps), "memfd:")
}

func TestConnsFilters(t *testing.T) {
	name := fmt.Sprintf("%d\x1b[2J\nand a long tail", os.Getpid())
	a, b := holder(t, "name="+name, "shm", "plain-server").holding(), holder(t, "shm").holding()
	both := a.pid() + ", " + b.pid()
	assert.Len(t, reportOf(t, both).Conns, 5)
	assert.Len(t, reportOf(t, a.pid(), "-process", b.pid()).Conns, 5)
	assert.Len(t, reportOf(t, both, "-port", b.port("shm")).Conns, 2)
	assert.Len(t, reportOf(t, both, "-port", ":"+b.port("shm")+" "+a.port("plain-server")).Conns, 3)

	table := connsOf(t, name).exits(0).stdout.String()
	assert.Equal(t, 3, strings.Count(table, `\x1b[2J\n`), table)
	assert.NotContains(t, table, "\x1b")

	byPath := connsOf(t, "./bin/"+name+",no such name", "-json").exits(0)
	assert.Len(t, decode[conns.Report](byPath).Conns, 3)
	assert.Equal(t, "rnet conns: no process has the name \"no such name\"\n", byPath.stderr.String())
}

func TestConnsListsASocketThatOutlivesItsConn(t *testing.T) {
	p := holder(t, "file").holding()
	report := reportOf(t, p.pid())
	assert.Empty(t, report.Incomplete)
	require.Len(t, report.Conns, 2)
	for _, c := range report.Conns {
		assert.Equal(t, "tcp restricted shm: one end has taken the connection's descriptor", c.Transport+" "+c.Reason+" "+c.Why)
	}
}

func TestConnsRefusesWhatItCannotMean(t *testing.T) {
	for want, args := range map[string][]string{
		"must be from 1 to 65535": {"-port", "70000"},
		"not a whole number":      {"-port", "http"},
		"the list is empty":       {"-process", ""},
		"are for -watch":          {"-interval", "2s"},
		"with -interval":          {"-watch", "2s"},
	} {
		assert.Contains(t, connsOf(t, "none", args...).exits(2).stderr.String(), want)
	}
	assert.Contains(t, connsOf(t, "99999999").exits(1).stderr.String(), "there is no process 99999999")
}

func TestConnsIsNotHungByAStoppedProcess(t *testing.T) {
	stopped, running := holder(t, everyKind...).holding(), holder(t, "shm").holding()
	stopped.stop()
	report := reportOf(t, stopped.pid()+","+running.pid())
	assert.Len(t, summaries(report, running, "shm"), 2)
	assert.Subset(t, summaries(report, stopped, everyKind...), everyConn[4:], "the kernel knows all of a fallback")
	assert.Len(t, summaries(report, stopped, "tcp"), 2, "and the addresses of an anchor")
	require.Len(t, report.Incomplete, 1)
	assert.Equal(t, stopped.Process.Pid, report.Incomplete[0].PID)

	table := connsOf(t, stopped.pid()).exits(0)
	assert.Contains(t, table.stderr.String(), "(pid "+stopped.pid()+") is not shown in full: it is stopped")
	assert.Regexp(t, `:`+stopped.port("tcp")+` +(\? +){6}\d+\+ +\d+\+ +\? +\?\n`, table.stdout.String())
	assert.Contains(t, table.stdout.String(), "refused (shm: no listener")

	stopped.signal(syscall.SIGCONT)
	assert.ElementsMatch(t, everyConn, summaries(reportOf(t, stopped.pid()), stopped, everyKind...))
}

func TestConnsGivesUpOnAProcessThatRunsAndIsSilent(t *testing.T) {
	p := holder(t, "tcp", "plain-server", "mute").holding()
	report := reportOf(t, p.pid(), "-timeout", "30ms")
	assert.Len(t, report.Conns, 3)
	require.Len(t, report.Incomplete, 1)
	assert.Equal(t, "it did not answer in 30ms", report.Incomplete[0].Why)
}

func TestConnsNamesAProcessThatCannotBeAsked(t *testing.T) {
	table := connsOf(t, holder(t, "old-link").holding().pid()).exits(0)
	assert.Contains(t, table.stderr.String(), "it has an older rnet")
}

func TestConnsShowsAUserOnlyThatUsers(t *testing.T) {
	const owner, stranger = 54321, 54322
	p := holder(t, everyKind...).as(owner).holding()
	assert.ElementsMatch(t, everyConn, summaries(reportOf(t, p.pid()), p, everyKind...), "to root")
	own := decode[conns.Report](connsOf(t, p.pid(), "-json").as(owner).exits(0))
	assert.ElementsMatch(t, everyConn, summaries(own, p, everyKind...))

	for name, watcher := range map[string]*process{
		"another user":        connsOf(t, p.pid(), "-json").as(stranger),
		"root of a container": connsOf(t, p.pid(), "-json").contained(stranger, stranger),
	} {
		report := decode[conns.Report](watcher.exits(0))
		assert.Empty(t, report.Conns, name)
		require.Len(t, report.Incomplete, 1, name)
		assert.Contains(t, report.Incomplete[0].Why, "you may not see", name)
	}
}

func TestConnsSeesIntoAContainer(t *testing.T) {
	uid, gid := os.Geteuid(), os.Getegid()
	if uid == 0 {
		uid, gid = 54321, 54321
	}
	p := holder(t, append([]string{"loopback"}, everyKind...)...).contained(uid, gid).holding()
	outsider := connsOf(t, p.pid(), "-json")
	if os.Geteuid() == 0 {
		report := reportOf(t, p.pid())
		require.ElementsMatch(t, everyConn, summaries(report, p, everyKind...))
		assert.Equal(t, uid, report.Conns[0].UID)
		outsider.under("setpriv --bounding-set=-sys_admin")
	}
	// One who may not enter its network gets no bytes from the kernel.
	want := append(everyConn[:4:4], "plain-server client tcp refused ? ? 0", "plain-client server tcp unannounced ? ? 700")
	assert.ElementsMatch(t, want, summaries(decode[conns.Report](outsider.exits(0)), p, everyKind...))
}

// under has a shell run the process, after these words.
func (p *process) under(words string) *process {
	p.Path, p.Args = "/bin/sh", append([]string{"sh", "-c", words + ` "$@"`, "sh"}, p.Args...)
	return p
}

func TestConnsListsManyWithFewDescriptors(t *testing.T) {
	p := holder(t, "shm*300", "plain-server*300").holding()
	report := decode[conns.Report](connsOf(t, p.pid(), "-json").under("ulimit -n 24 && exec").exits(0))
	assert.Equal(t, 900, len(report.Conns))
	assert.Empty(t, report.Incomplete)
}

func TestConnsWatchesRatesAndOutlivesTheProcess(t *testing.T) {
	server := rnetCommand(t, "cat", "-listen", anyPort)
	server.openInput()
	server.Stdout = nil
	client := rnetCommand(t, "cat", server.start().address())
	zeros, err := os.Open("/dev/zero")
	require.NoError(t, err)
	defer zeros.Close()
	client.Stdin = zeros
	watcher := connsOf(t, client.start().pid(), "-watch", "-interval", "20ms", "-json").start()

	var report conns.Report
	require.NoError(t, json.Unmarshal([]byte(watcher.stdout.await(t, `(?m)^(.*"carrier":"shm".*"writeRate":[1-9].*)\n`)), &report))
	assert.Equal(t, new(0.0), report.Conns[0].ReadRate)
	table := connsOf(t, server.pid(), "-watch", "-interval", "20ms", "-count", "2").exits(0).stdout.String()
	assert.Regexp(t, `^(\n?\d\d:\d\d:\d\d\nPROCESS.* WRITTEN/S +READ/S +REASON\n.* shm +shm +shm +0B .*\n){2}$`, table)

	client.signal(os.Kill)
	watcher.stdout.await(t, `(?s)"writeRate".*"conns":\[\],"incomplete":\[\]`)
	watcher.signal(os.Interrupt).exits(0)
}

func TestConnsEndsQuietlyWhenItsReaderDoes(t *testing.T) {
	watcher := connsOf(t, holder(t, "shm").holding().pid(), "-watch", "-interval", "10ms")
	watcher.Stdout = nil
	out, err := watcher.StdoutPipe()
	require.NoError(t, err)
	watcher.start()
	require.True(t, bufio.NewScanner(out).Scan())
	require.NoError(t, out.Close())
	assert.EqualError(t, watcher.Wait(), "signal: broken pipe")
	assert.Empty(t, watcher.stderr.String())
}
