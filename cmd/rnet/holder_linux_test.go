package main

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet"
)

const beHolder = "RNET_TEST_BE_HOLDER"

// Of each of a holder's connections, the client writes heldWritten bytes and the server reads heldRead.
const heldWritten, heldRead = 1000, 300

// hold is a program that makes connections to itself, prints each kind's port, and
// keeps them until its input ends. Each argument is a kind, such as "shm", or "shm*100".
func hold(kinds []string) {
	var held []io.Closer
	for _, arg := range kinds {
		kind, times, _ := strings.Cut(arg, "*")
		n, _ := strconv.Atoi(times)
		network, host, listen, dial := "tcp", "127.0.0.1:0", rnet.Listen, (&rnet.Dialer{NegotiationTimeout: hangGuard}).Dial
		switch name, named := strings.CutPrefix(kind, "name="); {
		case named:
			check(os.WriteFile("/proc/self/comm", []byte(name), 0))
			continue
		case kind == "loopback":
			raiseLoopback()
			continue
		case kind == "old-link": // all that shows of a release that has no beacon
			region, err := unix.MemfdCreate("rnet-shm", 0)
			check(err)
			_, err = unix.Mmap(region, 0, 1, unix.PROT_NONE, unix.MAP_SHARED)
			check(err)
			continue
		case kind == "mute": // its answers cannot be written
			check(unix.Setrlimit(unix.RLIMIT_FSIZE, new(unix.Rlimit)))
			continue
		case kind == "shm":
			network = kind
		case kind == "plain-server":
			listen = net.Listen
		case kind == "plain-client":
			host, dial = "[::1]:0", net.Dial
		}
		ln, err := listen(network, host)
		check(err)
		for range max(n, 1) {
			accepted := make(chan net.Conn)
			go func() {
				server, err := ln.Accept()
				check(err)
				_, err = io.ReadFull(server, make([]byte, heldRead))
				check(err)
				accepted <- server
			}()
			client, err := dial(network, ln.Addr().String())
			check(err)
			_, err = client.Write(make([]byte, heldWritten))
			check(err)
			if held = append(held, client, <-accepted); kind == "file" { // only the client's descriptor is kept
				file, err := client.(interface{ File() (*os.File, error) }).File()
				check(errors.Join(err, client.Close()))
				held = append(held, file)
			}
		}
		fmt.Printf("%s=%d\n", kind, ln.Addr().(*net.TCPAddr).Port)
		check(ln.Close())
	}
	fmt.Println("holding")
	_, _ = io.Copy(io.Discard, os.Stdin)
	for _, conn := range held {
		_ = conn.Close()
	}
	os.Exit(0)
}

func raiseLoopback() {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	check(err)
	request, err := unix.NewIfreq("lo")
	check(err)
	request.SetUint16(unix.IFF_UP)
	check(unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// holder prepares a process that runs hold.
func holder(t *testing.T, kinds ...string) *process {
	p := rnetCommand(t, kinds...)
	p.Env = append(p.Env, beCommand+"=", beHolder+"=1")
	p.openInput()
	return p
}

func (p *process) holding() *process {
	p.t.Helper()
	if err := p.Start(); err != nil && p.SysProcAttr != nil && os.Getenv("CI") != "true" {
		p.t.Skip("no right to other users or namespaces:", err)
	} else if err != nil {
		p.t.Fatal(err)
	}
	p.stdout.await(p.t, "holding")
	return p
}

func (p *process) pid() string             { return strconv.Itoa(p.Process.Pid) }
func (p *process) port(kind string) string { return p.stdout.await(p.t, kind+`=(\d+)\n`) }

// as runs the process as another user, who could not find the test's binary by its name.
func (p *process) as(uid uint32) *process {
	if os.Geteuid() != 0 {
		p.t.Skip("only root can be another user")
	}
	p.Path, p.Dir, p.SysProcAttr = "/proc/self/exe", "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
	return p
}

// contained gives the process namespaces of its own, in which it is root.
func (p *process) contained(uid, gid int) *process {
	p.Path, p.Dir, p.SysProcAttr = "/proc/self/exe", "/", &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID | syscall.CLONE_NEWNET | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: uid, Size: 1}}, GidMappings: []syscall.SysProcIDMap{{HostID: gid, Size: 1}},
		Credential: &syscall.Credential{NoSetGroups: true},
	}
	return p
}
