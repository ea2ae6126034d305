//go:build programs

package gotool_test

import (
	"archive/zip"
	"bufio"
	"debug/elf"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	hasPath       = `msg="connection has a path" from=rnet transport=shm`
	staticNotice  = "will no longer be static"
	transferBytes = 64 << 20
)

// dials is a program that makes one connection to itself.
const dials = `package main

import "net"

func main() {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err == nil {
		_, err = net.Dial("tcp", ln.Addr().String())
	}
	if err != nil {
		println(err.Error())
	}
}
`

func (s shell) getsPath(program string, args ...string) {
	s.t.Helper()
	assert.Contains(s.t, s.with("RNET_LOG=info").run(program, args...), hasPath)
}

func TestConnsSeesAnUneditedProgram(t *testing.T) {
	plain, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer plain.Close()
	s := newModule(t)
	s.write("holds/main.go", `package main

import (
	"net"
	"os"
)

var held [3]net.Conn

func main() {
	ln, _ := net.Listen("tcp", "127.0.0.1:0")
	held[0], _ = net.Dial("tcp", ln.Addr().String())
	held[1], _ = ln.Accept()
	held[2], _ = net.Dial("tcp", os.Args[1])
	held[2].Write([]byte("hello"))
	os.Stdout.Close()
	os.Stdin.Read(make([]byte, 1))
}
`)
	s.rnetGo("build", "-o", "bin/", "./holds")
	holds := s.command(s.path("bin/holds"), plain.Addr().String())
	input, err := holds.StdinPipe()
	require.NoError(t, err)
	ready, err := holds.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, holds.Start())
	_, _ = io.Copy(io.Discard, ready)

	table := s.run(rnet, "conns", "-timeout", "1m", "-process", strconv.Itoa(holds.Process.Pid))
	assert.Regexp(t, plain.Addr().String()+` +tcp +- +tcp +5B .* refused \(shm: `, table)
	assert.Len(t, regexp.MustCompile(`\nholds .* shm +shm `).FindAllString(table, -1), 2, table)
	require.NoError(t, input.Close())
	require.NoError(t, holds.Wait())
}

func TestWhatProgramsExpectOfNet(t *testing.T) {
	eachToolchain(t, func(t *testing.T, toolchain string) {
		s := newModule(t, toolchain)
		s.rnetGo("test", "-count=1", "./checks")
		if !testing.Short() {
			s.rnetGo("test", "-count=1", "-race", "-skip", "OnTheStack", "./checks") // where the detector moves buffers off it
			s.with("CGO_ENABLED=0").rnetGo("test", "-count=1", "./checks")
		}
	})
}

// transfer returns how many bytes the kernel's TCP has carried.
func transfer(sender, receiver shell, sendProgram, ending string, code int) int {
	t, size := sender.t, strconv.Itoa(transferBytes)
	receive := receiver.command(receiver.path("bin/receive"), "127.0.0.1:0", size, "100ms")
	receive.Stderr = os.Stderr
	pipe, err := receive.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, receive.Start())
	out := bufio.NewReader(pipe)
	address, err := out.ReadString('\n')
	require.NoError(t, err)
	sender.exits(code, sender.path(sendProgram), strings.TrimSpace(address), size, ending)
	report, _ := io.ReadAll(out)
	require.NoError(t, receive.Wait())
	var byKernel int
	_, err = fmt.Sscanf(string(report), "received "+size+" bytes and EOF, %d by kernel TCP", &byKernel)
	require.NoError(t, err)
	return byKernel
}

func TestTwoProcesses(t *testing.T) {
	s := newModule(t)
	s.rnetGo("build", "-o", "bin/", "./send", "./receive")
	s.run("go", "build", "-o", "bin/plain", "./send")
	for ending, code := range map[string]int{"return": 0, "exit": 0, "fail": 3, "close": 0} {
		assert.Less(t, transfer(s, s, "bin/send", ending, code), transferBytes/5, ending)
		assert.Less(t, transfer(s.with("RNET_TRANSPORTS=shm"), s, "bin/send", ending, code), transferBytes/5, "%s, with TCP forbidden", ending)
	}
	off := s.with("RNET_TRANSPORTS=tcp", "RNET_FABRIC=nonsense")
	const andFIN = transferBytes + 1
	assert.Equal(t, andFIN, transfer(off, s, "bin/send", "exit", 0))
	assert.Equal(t, andFIN, transfer(s, off, "bin/send", "exit", 0))
	assert.Equal(t, andFIN, transfer(s, s, "bin/plain", "exit", 0))
}

// readsWhileExiting has goroutines in Read on both ends as it returns from main.
const readsWhileExiting = `package main

import "net"

func main() {
	ln, _ := net.Listen("tcp", "127.0.0.1:0")
	for range 20 {
		client, _ := net.Dial("tcp", ln.Addr().String())
		server, _ := ln.Accept()
		for _, conn := range []net.Conn{client, server} {
			go func() {
				_, err := conn.Read(make([]byte, 1))
				panic(err)
			}()
		}
	}
}
`

func TestAnExitFailsNoCall(t *testing.T) {
	s := newModule(t)
	s.write("reads/main.go", readsWhileExiting)
	s.rnetGo("build", "-o", "bin/", "./reads")
	for _, allowed := range []string{"", "shm"} {
		assert.Empty(t, s.with("RNET_TRANSPORTS="+allowed).run(s.path("bin/reads")))
	}
}

// fillsItsLimit dials its own listeners until descriptors run out, and prints how many sockets it has.
const fillsItsLimit = `package main

import (
	"errors"
	"fmt"
	"net"
	"syscall"
)

func main() {
	_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 256, Max: 256})
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	var conns []net.Conn
	for err == nil {
		var conn net.Conn
		if len(conns)%2 == 0 {
			conn, err = net.Dial("tcp", ln.Addr().String())
		} else {
			conn, err = ln.Accept()
		}
		if err == nil {
			conns = append(conns, conn)
		}
	}
	for i := 0; i+1 < len(conns); i += 2 {
		got := []byte{0}
		conns[i].Write([]byte{byte(i)})
		if _, err := conns[i+1].Read(got); err != nil || got[0] != byte(i) {
			panic(fmt.Sprint(i, got, err))
		}
	}
	fmt.Println(len(conns), errors.Is(err, syscall.EMFILE))
}
`

func TestAProgramGetsNearlyAllOfItsDescriptors(t *testing.T) {
	s := newModule(t)
	s.write("fills/main.go", fillsItsLimit)
	s.rnetGo("build", "-o", "bin/", "./fills")
	sockets := func(allowed string) (n int) {
		_, err := fmt.Sscanf(s.with("RNET_TRANSPORTS="+allowed).run(s.path("bin/fills")), "%d true", &n)
		require.NoError(t, err)
		return n
	}
	plain, ours := sockets("tcp"), sockets("")
	t.Logf("%d sockets, and %d on TCP alone", ours, plain)
	assert.GreaterOrEqual(t, ours, plain-8)
}

func TestVariables(t *testing.T) {
	s := newModule(t)
	s.write("dials/main.go", dials)
	s.rnetGo("build", "-o", "bin/", "./dials")
	program := s.path("bin/dials")
	assert.Empty(t, s.run(program))
	assert.Empty(t, s.with("RNET_LOG=off").run(program))
	s.with("RNET_DEVICE=no_such_0", "RNET_FABRIC=10.0.0.0/8=11.0.0.0/8").getsPath(program)
	for _, name := range []string{"RNET_TRANSPORTS", "RNET_LOG", "RNET_DEVICE", "RNET_FABRIC"} {
		assert.Contains(t, s.with(name+"=a b").run(program), "listen tcp 127.0.0.1:0: "+name+": ")
	}
}

func contentsOf(t *testing.T, dir string) map[string]string {
	contents := map[string]string{}
	require.NoError(t, filepath.WalkDir(dir, func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			var data []byte
			data, err = os.ReadFile(name)
			contents[name] = string(data)
		}
		return err
	}))
	return contents
}

// publish returns the environment in which example.test/tool@v1.0.0 can be fetched.
func publish(t *testing.T, goLine string) []string {
	proxy := shell{t: t, dir: t.TempDir()}
	goMod := "module example.test/tool\n\ngo " + goLine + "\n"
	var archive strings.Builder
	zipper := zip.NewWriter(&archive)
	for name, content := range map[string]string{"go.mod": goMod, "main.go": dials} {
		w, _ := zipper.Create("example.test/tool@v1.0.0/" + name)
		_, _ = io.WriteString(w, content)
	}
	require.NoError(t, zipper.Close())
	for name, content := range map[string]string{"list": "v1.0.0\n", "v1.0.0.info": `{"Version":"v1.0.0"}`, "v1.0.0.mod": goMod, "v1.0.0.zip": archive.String()} {
		proxy.write("example.test/tool/@v/"+name, content)
	}
	return []string{
		"GOPROXY=file://" + proxy.dir + ",file://" + proxy.goEnv("GOMODCACHE") + "/cache/download", "GONOSUMDB=example.test",
		"GOMODCACHE=" + t.TempDir(), "GOFLAGS=-modcacherw", "GOBIN=" + t.TempDir(),
	}
}

func TestKindsOfBuild(t *testing.T) {
	t.Run("vendor", func(t *testing.T) {
		// The program's x/sys and x/net are its own, though rnet and Go have those too.
		s := newModule(t, "GOPROXY=off")
		s.write("go.mod", "module example.test/programs\n\ngo 1.22\n\nrequire (\ngolang.org/x/sys v0.1.0\ngolang.org/x/net v0.1.0\n)\n"+
			"replace golang.org/x/sys => ./sys\nreplace golang.org/x/net => ./xnet\n")
		s.write("sys/go.mod", "module golang.org/x/sys\n")
		s.write("sys/unix/unix.go", "package unix\nconst Own = 1\n")
		s.write("xnet/go.mod", "module golang.org/x/net\n")
		s.write("xnet/dns/dnsmessage/dns.go", "package dnsmessage\nconst Own = 1\n")
		s.write("dials/main.go", dials)
		s.write("dials/own.go", "package main\nimport (\n\"golang.org/x/sys/unix\"\n\"golang.org/x/net/dns/dnsmessage\"\n)\nconst _ = unix.Own + dnsmessage.Own\n")
		s.run("go", "mod", "vendor")
		before := contentsOf(t, s.dir)
		for _, mode := range []string{"-mod=vendor", "-mod=readonly", "-mod=mod"} {
			s.with("GOFLAGS=-buildvcs=false "+mode).getsPath(rnet, "go", "run", "./dials")
		}
		assert.Equal(t, before, contentsOf(t, s.dir))
	})
	t.Run("workspace, -C and files", func(t *testing.T) {
		s := newModule(t)
		s.write("go.work", "go 1.22\nuse (\n.\n./other\n)\n")
		s.write("other/go.mod", "module example.test/other\n\ngo 1.22\n")
		s.write("other/main.go", dials)
		s.getsPath(rnet, "go", "run", "example.test/other")
		s.getsPath(rnet, "go", "run", "-C", "other", "main.go", "an@argument", "-h")
	})
	t.Run("-modfile and -overlay", func(t *testing.T) {
		s := newModule(t)
		s.write("other.mod", "module example.test/other\n\ngo 1.22\n")
		s.write("dials.txt", dials)
		s.write("overlay.json", `{"Replace": {"nonet/main.go": "dials.txt"}}`)
		s.getsPath(rnet, "go", "run", "-modfile", "other.mod", "-overlay=overlay.json", "example.test/other/nonet")
	})
	t.Run("cgo", func(t *testing.T) { newModule(t).getsPath(rnet, "go", "run", "./withcgo") })
	t.Run("pkg@version", func(t *testing.T) {
		// The module cache is empty, and the local go.mod must not count.
		s := newModule(t, publish(t, "1.22")...)
		s.write("go.mod", "module example.test/programs\n\ngo 1.999\n")
		s.with("GOTOOLCHAIN=auto").rnetGo("install", "example.test/tool@latest")
		s.with("GOTOOLCHAIN=auto").getsPath(rnet, "go", "run", "example.test/tool@v1.0.0")
		s.getsPath(filepath.Join(shell{t: t, env: s.env}.goEnv("GOBIN"), "tool"))
	})
}

func TestASwitchOfToolchainKeepsRnet(t *testing.T) {
	needsManyBuilds(t)
	oldest, newest := toolchains[0], toolchains[len(toolchains)-1]
	s := newModule(t, "GOTOOLCHAIN="+oldest+"+auto")
	s.write("go.mod", "module example.test/programs\n\ngo "+newest[len("go"):]+"\n")
	s.write("dials/main.go", dials)
	s.rnetGo("build", "-o", "bin/", "./dials")
	assert.Contains(t, s.run("go", "version", "bin/dials"), newest)
	s.getsPath(s.path("bin/dials"))

	// Here it is the fetched module that asks, and the toolchain is found on the PATH.
	tools := t.TempDir()
	require.NoError(t, os.Symlink(filepath.Join(s.goEnv("GOROOT"), "bin/go"), filepath.Join(tools, newest)))
	s = newModule(t, publish(t, newest[len("go"):])...).with("GOTOOLCHAIN=path", "PATH="+tools+":"+os.Getenv("PATH"))
	s.rnetGo("install", "example.test/tool@v1.0.0")
	program := filepath.Join(s.goEnv("GOBIN"), "tool")
	assert.Contains(t, s.run("go", "version", program), newest)
	s.getsPath(program)
}

func isStatic(t *testing.T, program string) bool {
	f, err := elf.Open(program)
	require.NoError(t, err)
	defer f.Close()
	return f.Section(".interp") == nil
}

func TestStaticBinaries(t *testing.T) {
	needsManyBuilds(t)
	for _, c := range []struct {
		env, flag, program string
		says, static       bool
	}{
		{"CGO_ENABLED=0", "-tags=", "dials", true, false},
		{"CGO_ENABLED=0", "-tags=other,nordma", "dials", false, true},
		{"CGO_ENABLED=0", "-tags=", "nonet", false, true},
		{"CGO_ENABLED=1", "-tags=netgo", "dials", true, false},
		{"CGO_ENABLED=1", "-tags=netgo,nordma", "dials", false, true},
		{"CGO_ENABLED=1", "-tags=", "dials", false, false}, // as a plain build
	} {
		s := newModule(t, c.env)
		s.write("dials/main.go", dials)
		said := s.rnetGo("build", c.flag, "-o", "program", "./"+c.program)
		assert.Equal(t, c.says, strings.Contains(said, "example.test/programs/dials "+staticNotice), "%+v: %s", c, said)
		assert.Equal(t, c.static, isStatic(t, s.path("program")), "%+v", c)
		if c.program == "dials" {
			s.getsPath(s.path("program"))
		}
	}
}

// A static C library that loads the host's shared one crashes, unless they are of one version.
func TestAStaticCLibraryLoadsNoOther(t *testing.T) {
	s := newModule(t, "CGO_ENABLED=1")
	s.write("dials/main.go", dials)
	assert.Contains(t, s.rnetGo("build", "-ldflags", "-extldflags -static", "-o", "program", "./dials"), "has shm, and no RDMA")
	require.True(t, isStatic(t, s.path("program")))
	said := s.with("RNET_LOG=info").run(s.path("program"))
	assert.Contains(t, said, "the program is linked statically")
	assert.Contains(t, said, hasPath)
}

func TestCrossBuilds(t *testing.T) {
	needsManyBuilds(t)
	for goarch, machine := range map[string]elf.Machine{"arm64": elf.EM_AARCH64, "riscv64": elf.EM_RISCV} {
		s := newModule(t, "CGO_ENABLED=0", "GOARCH="+goarch)
		said := s.rnetGo("build", "-o", "program", "./send")
		f, err := elf.Open(s.path("program"))
		require.NoError(t, err)
		assert.Equal(t, machine, f.Machine)
		require.NoError(t, f.Close())
		assert.Contains(t, s.run("go", "tool", "nm", "program"), "internal/rnet.Dial")
		assert.Equal(t, !isStatic(t, s.path("program")), strings.Contains(said, staticNotice), goarch)
	}
}

// A generator or a test inherits the GOROOT, and may build for another system.
func TestTheRootBuildsForOtherSystems(t *testing.T) {
	s := newModule(t, "CGO_ENABLED=0")
	s.write("dials/main.go", dials)
	for _, target := range []string{"GOOS=darwin GOARCH=arm64", "GOOS=windows GOARCH=amd64", "GOOS=js GOARCH=wasm"} {
		s.write("dials/generate.go", "package main\n\n//go:generate env "+target+" go build -o program\n")
		s.rnetGo("generate", "./dials")
		require.NoError(t, os.Remove(s.path("dials/program")))
		if testing.Short() {
			break
		}
	}
}

func TestItSaysWhatItCannotDo(t *testing.T) {
	s := newModule(t)
	assert.Contains(t, s.with("GOOS=windows").rnetGo("build", "-n", "./nonet"), "this build for windows is a plain one")
	assert.Contains(t, s.exits(1, rnet, "go", "build", "-compiler", "gccgo", "./nonet"), "cannot patch")
	assert.Contains(t, s.with("GOCACHE=off").exits(1, rnet, "go", "build", "./nonet"), "set GOCACHE")
	assert.Contains(t, s.with("PATH=").exits(1, rnet, "go", "build"), "needs the go tool")
	assert.Contains(t, s.exits(2, rnet, "go"), "build, install, run or test")
	assert.Contains(t, s.exits(2, rnet, "go", "frob"), "unknown command")
	assert.Contains(t, s.exits(1, rnet, "go", "build", "./missing"), "missing")
	offline := s.with("GOPROXY=off", "GOMODCACHE="+t.TempDir(), "GOCACHE="+t.TempDir())
	assert.Contains(t, offline.exits(1, rnet, "go", "build", "./nonet"), "go mod download golang.org/x/sys@v")
	s.write("overlay.json", fmt.Sprintf(`{"Replace": {%q: "nonet/main.go"}}`, s.goEnv("GOROOT")+"/src/net/dial.go"))
	assert.Contains(t, s.exits(1, rnet, "go", "build", "-overlay", "overlay.json", "./nonet"), "cannot change the standard library")
	assert.Equal(t, s.goEnv("GOROOT")+"\n", s.rnetGo("env", "GOROOT"))
}

func TestBuildsAtOnceShareOneRoot(t *testing.T) {
	cache := t.TempDir()
	s := newModule(t, "GOCACHE="+cache)
	var builds sync.WaitGroup
	for range 4 {
		builds.Go(func() {
			out, err := s.command(rnet, "go", "build", "-n", "-o", "program", "./send").CombinedOutput()
			assert.NoError(t, err, "%.2000s", out)
			assert.Contains(t, string(out), "rnet_linux.go")
		})
	}
	builds.Wait()
	roots, _ := filepath.Glob(filepath.Join(cache, "rnet/*"))
	require.Len(t, roots, 1)

	// So does a test that rnet go runs, if it runs rnet go in turn.
	s.with("GOROOT="+roots[0]).rnetGo("build", "-n", "-o", "program", "./send")
	again, _ := filepath.Glob(filepath.Join(cache, "rnet/*"))
	assert.Equal(t, roots, again)
}
