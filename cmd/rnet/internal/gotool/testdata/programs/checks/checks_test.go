//go:build go1.23

// Package checks is what a program may expect of package net with rnet beneath it.
// It imports only the standard library.
package checks

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand"
	"net"
	"net/http/httptrace"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"
)

var payload = func() []byte {
	p := make([]byte, 16<<20)
	rand.New(rand.NewSource(1)).Read(p)
	return p
}()

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func listen(t *testing.T) *net.TCPListener {
	ln := must(net.Listen("tcp", "127.0.0.1:0")).(*net.TCPListener)
	t.Cleanup(func() { ln.Close() })
	return ln
}

func connect(t *testing.T, ln net.Listener) (client, server *net.TCPConn) {
	client = must(net.Dial("tcp", ln.Addr().String())).(*net.TCPConn)
	server = must(ln.Accept()).(*net.TCPConn)
	t.Cleanup(func() { client.Close(); server.Close() })
	return client, server
}

func pair(t *testing.T) (client, server *net.TCPConn) { return connect(t, listen(t)) }

// sysfd looks where programs do that want the number without SyscallConn.
func sysfd(socket any) int {
	return int(reflect.ValueOf(socket).Elem().FieldByName("fd").Elem().FieldByName("pfd").FieldByName("Sysfd").Int())
}

func receivedByKernel(conn *net.TCPConn) int {
	var info [136]byte
	size := uint32(len(info))
	if _, _, errno := syscall.Syscall6(syscall.SYS_GETSOCKOPT, uintptr(sysfd(conn)), syscall.IPPROTO_TCP, syscall.TCP_INFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		panic(errno)
	}
	return int(binary.NativeEndian.Uint64(info[128:]))
}

// getOnPath sends until the kernel carries no more, since a sender moves only once it is invited.
func getOnPath(t *testing.T, from *net.TCPConn, to *net.TCPConn, reader io.Reader) {
	t.Helper()
	for end := time.Now().Add(30 * time.Second); time.Now().Before(end); time.Sleep(time.Millisecond) {
		before := receivedByKernel(to)
		must(from.Write(payload[:100]))
		if must(io.ReadFull(reader, make([]byte, 100))); receivedByKernel(to) == before {
			return
		}
	}
	t.Fatal("the connection stays on kernel TCP")
}

func send(conn *net.TCPConn, r io.Reader) {
	must(io.Copy(conn, r))
	check(conn.CloseWrite())
}

// expectPayload reads to the end, and wants the kernel to have carried little of it.
func expectPayload(t *testing.T, conn *net.TCPConn, r io.Reader) {
	t.Helper()
	before := receivedByKernel(conn)
	if got := must(io.ReadAll(r)); !bytes.Equal(got, payload) {
		t.Fatalf("got %d bytes that are not the %d sent", len(got), len(payload))
	}
	if n := receivedByKernel(conn) - before; n > len(payload)/5 {
		t.Fatalf("the kernel carried %d bytes", n)
	}
}

func carries(t *testing.T, from, to *net.TCPConn) {
	t.Helper()
	getOnPath(t, from, to, to)
	go send(from, bytes.NewReader(payload))
	expectPayload(t, to, to)
}

func TestEveryWayIn(t *testing.T) {
	loopback := &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}
	t.Run("Dial", func(t *testing.T) {
		client, server := pair(t)
		carries(t, client, server)
		carries(t, server, client)
	})
	t.Run("DialTCP", func(t *testing.T) {
		ln := must(net.ListenTCP("tcp4", loopback))
		defer ln.Close()
		client := must(net.DialTCP("tcp4", loopback, ln.Addr().(*net.TCPAddr)))
		carries(t, client, must(ln.AcceptTCP()))
	})
	t.Run("name and wildcard", func(t *testing.T) {
		ln := must(net.Listen("tcp", ":0")).(*net.TCPListener)
		defer ln.Close()
		client := must(net.DialTimeout("tcp", fmt.Sprint("localhost:", ln.Addr().(*net.TCPAddr).Port), time.Minute))
		carries(t, client.(*net.TCPConn), must(ln.AcceptTCP()))
	})
	t.Run("FileListener", func(t *testing.T) {
		first := listen(t)
		f := must(first.File())
		defer f.Close()
		check(first.Close())
		ln := must(net.FileListener(f)).(*net.TCPListener)
		defer ln.Close()
		client, server := connect(t, ln)
		carries(t, client, server)
	})
}

func TestSpliceAndSendfileDoNotPassThePathBy(t *testing.T) {
	name := filepath.Join(t.TempDir(), "file")
	t.Run("to a file", func(t *testing.T) {
		client, server := pair(t)
		getOnPath(t, client, server, server)
		go send(client, bytes.NewReader(payload))
		f := must(os.Create(name))
		defer f.Close()
		must(io.CopyN(f, server, 1<<20))
		must(f.ReadFrom(io.LimitReader(struct{ *net.TCPConn }{server}, 1<<20)))
		must(io.Copy(f, server))
		expectPayload(t, server, io.NewSectionReader(f, 0, 1<<30))
	})
	t.Run("from a file", func(t *testing.T) {
		client, server := pair(t)
		getOnPath(t, client, server, server)
		go send(client, must(os.Open(name)))
		expectPayload(t, server, server)
	})
	t.Run("a proxy", func(t *testing.T) {
		client, near := pair(t)
		far, server := pair(t)
		getOnPath(t, client, near, near)
		getOnPath(t, far, server, server)
		go send(client, bytes.NewReader(payload))
		go send(far, near)
		expectPayload(t, server, server)
	})
	t.Run("to a plain connection", func(t *testing.T) {
		client, near := pair(t)
		getOnPath(t, client, near, near)
		t.Setenv("RNET_TRANSPORTS", "tcp")
		far, server := pair(t)
		go send(client, bytes.NewReader(payload))
		go func() {
			must(io.CopyN(far, near, 1<<20))
			must(io.CopyN(far, struct{ *net.TCPConn }{near}, 1<<20))
			send(far, near)
		}()
		expectPayload(t, near, server)
	})
}

func TestFileKeepsWhatATimeoutLeftUnsent(t *testing.T) {
	client, server := pair(t)
	getOnPath(t, client, server, server)
	name := filepath.Join(t.TempDir(), "file")
	check(os.WriteFile(name, payload, 0o600))
	f := must(os.Open(name))
	check(client.SetWriteDeadline(time.Now().Add(50 * time.Millisecond)))
	if _, err := client.ReadFrom(f); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatal(err)
	}
	check(client.SetWriteDeadline(time.Time{}))
	go send(client, f)
	expectPayload(t, server, server)
}

func TestConcurrentBuffersStayWhole(t *testing.T) {
	const writers, rounds, parts, part = 8, 50, 5, 9000
	client, server := pair(t)
	getOnPath(t, client, server, server)
	var wg sync.WaitGroup
	defer wg.Wait()
	for w := range writers {
		wg.Add(1)
		go func() {
			defer wg.Done()
			for range rounds {
				buffers := net.Buffers(slices.Repeat([][]byte{bytes.Repeat([]byte{byte(w)}, part)}, parts))
				if n, err := buffers.WriteTo(client); err != nil || n != parts*part || len(buffers) != 0 {
					t.Error(n, err, len(buffers))
				}
			}
		}()
	}
	message := make([]byte, parts*part)
	for range writers * rounds {
		if must(io.ReadFull(server, message)); bytes.Count(message, message[:1]) != len(message) {
			t.Error("two writes are interleaved")
		}
	}
}

// A rawReader reads as gRPC does.
type rawReader struct{ syscall.RawConn }

func (r rawReader) Read(p []byte) (n int, err error) {
	if rawErr := r.RawConn.Read(func(fd uintptr) bool {
		n, err = syscall.Read(int(fd), p)
		return err != syscall.EAGAIN
	}); rawErr != nil {
		return 0, rawErr
	}
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return max(n, 0), err
}

func TestRawReads(t *testing.T) {
	for _, transports := range []string{"", "shm"} {
		t.Run("RNET_TRANSPORTS="+transports, func(t *testing.T) {
			t.Setenv("RNET_TRANSPORTS", transports)
			client, server := pair(t)
			reader := rawReader{must(server.SyscallConn())}
			check(reader.Control(func(fd uintptr) { must(syscall.Getpeername(int(fd))) }))
			go func() { time.Sleep(10 * time.Millisecond); client.Write([]byte{1}) }()
			must(reader.Read(make([]byte, 1)))
			getOnPath(t, client, server, reader)

			check(server.SetReadDeadline(time.Now().Add(10 * time.Millisecond)))
			if _, err := reader.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) || err.(*net.OpError).Op != "raw-read" {
				t.Fatal(err)
			}
			check(server.SetReadDeadline(time.Time{}))
			go send(client, bytes.NewReader(payload))
			expectPayload(t, server, reader)
		})
	}
}

func TestFileContinuesTheStream(t *testing.T) {
	client, server := pair(t)
	getOnPath(t, client, server, server)
	must(client.Write([]byte("before, ")))
	f := must(server.File())
	defer f.Close()
	check(server.Close())
	go send(client, bytes.NewReader([]byte("after")))
	if got := string(must(io.ReadAll(f))); got != "before, after" {
		t.Fatal(got)
	}
}

// describe shows every layer of an error, with the package of its type.
func describe(err error) (layers string) {
	for ; err != nil; err = errors.Unwrap(err) {
		kind := reflect.TypeOf(err)
		if kind.Kind() == reflect.Pointer {
			kind = kind.Elem()
		}
		layers += kind.PkgPath() + "." + kind.Name() + " "
		if op, ok := err.(*net.OpError); ok {
			layers += fmt.Sprintf("(%s %s %T %T) ", op.Op, op.Net, op.Source, op.Addr)
		}
	}
	return layers
}

func TestErrorsAreThoseOfPlainNet(t *testing.T) {
	failures := func() (described []string) {
		note := func(_ any, err error) { described = append(described, describe(err)) }
		ln := listen(t)
		address := ln.Addr().String()
		client, server := connect(t, ln)
		note(net.Listen("tcp", address))
		note(net.DialTCP("tcp4", &net.TCPAddr{IP: net.IPv6loopback}, ln.Addr().(*net.TCPAddr)))
		note((&net.Dialer{Control: func(string, string, syscall.RawConn) error { return context.Canceled }}).Dial("tcp", address))
		ctx, cancel := context.WithCancel(context.Background())
		cancel()
		note(new(net.Dialer).DialContext(ctx, "tcp", address))
		check(ln.SetDeadline(time.Unix(1, 0)))
		note(ln.Accept())
		check(client.SetDeadline(time.Unix(1, 0)))
		note(client.Read(make([]byte, 1)))
		note(client.Write(make([]byte, 1)))
		note((&net.Buffers{{1}}).WriteTo(client))
		check(client.SetLinger(0))
		check(client.Close())
		note(server.Read(make([]byte, 1)))

		raw := must(client.SyscallConn())
		note(client.Read(make([]byte, 1)))
		note(client.WriteTo(io.Discard))
		note(client.File())
		check(ln.Close())
		note(ln.Accept())
		note(ln.File())
		note(net.Dial("tcp", address))
		for _, err := range []error{
			client.Close(), client.CloseRead(), client.CloseWrite(), client.SetDeadline(time.Time{}), client.SetLinger(1), client.SetNoDelay(true),
			client.SetReadBuffer(1), client.SetWriteBuffer(1), client.SetKeepAlive(true), client.SetKeepAlivePeriod(time.Second),
			client.SetKeepAliveConfig(net.KeepAliveConfig{}), raw.Control(func(uintptr) {}), raw.Read(func(uintptr) bool { return true }),
			raw.Write(func(uintptr) bool { return true }), ln.Close(), ln.SetDeadline(time.Time{}),
		} {
			note(nil, err)
		}
		return described
	}
	ours := failures()
	t.Setenv("RNET_TRANSPORTS", "tcp")
	for i, plain := range failures() {
		if ours[i] != plain || plain == "" {
			t.Errorf("failure %d is %s, and without rnet %s", i, ours[i], plain)
		}
	}
}

func TestHooksRunOnce(t *testing.T) {
	var calls []string
	ctx := httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{
		ConnectStart: func(string, string) { calls = append(calls, "start") },
		ConnectDone:  func(string, string, error) { calls = append(calls, "done") },
	})
	ln := listen(t)
	d := net.Dialer{Control: func(string, string, syscall.RawConn) error { calls = append(calls, "control"); return nil }}
	client := must(d.DialContext(ctx, "tcp", ln.Addr().String()))
	if !slices.Equal(calls, []string{"start", "control", "done"}) {
		t.Fatal(calls)
	}
	carries(t, client.(*net.TCPConn), must(ln.AcceptTCP()))
}

func TestAPlainServerGetsAPlainConnection(t *testing.T) {
	t.Setenv("RNET_TRANSPORTS", "tcp")
	ln := listen(t)
	t.Setenv("RNET_TRANSPORTS", "")
	client, server := connect(t, ln)
	if !reflect.ValueOf(client).Elem().FieldByName("fd").Elem().FieldByName("rnetSocket").IsNil() {
		t.Fatal("its calls are diverted")
	}
	runtime.GC()
	go send(client, bytes.NewReader(payload))
	if got := must(io.ReadAll(server)); !bytes.Equal(got, payload) || receivedByKernel(server) != len(payload)+1 { // and the FIN
		t.Fatal(len(got), receivedByKernel(server))
	}
}

func TestDroppedSocketsAreClosed(t *testing.T) {
	collect := func(what string, gone func() bool) {
		for end := time.Now().Add(30 * time.Second); !gone(); runtime.GC() {
			if time.Now().After(end) {
				t.Fatal(what, "stays open")
			}
		}
	}
	for _, serverAllows := range []string{"", "tcp"} {
		t.Setenv("RNET_TRANSPORTS", serverAllows)
		ln := listen(t)
		t.Setenv("RNET_TRANSPORTS", "")
		must(net.Dial("tcp", ln.Addr().String()))
		server := must(ln.Accept())
		collect("a connection", func() bool {
			check(server.SetReadDeadline(time.Now().Add(10 * time.Millisecond)))
			_, err := server.Read(make([]byte, 1))
			return err == io.EOF
		})
	}
	address := must(net.Listen("tcp", "127.0.0.1:0")).Addr().String()
	collect("a listener", func() bool {
		ln, err := net.Listen("tcp", address)
		return err == nil && ln.Close() == nil
	})
}

func TestReadBuffersStayOnTheStack(t *testing.T) {
	zero := must(os.Open("/dev/zero"))
	defer zero.Close()
	client, server := pair(t)
	must(client.Write(payload[:2000]))
	if allocs := testing.AllocsPerRun(100, func() {
		var buf [8]byte
		zero.Read(buf[:])
		server.Read(buf[:])
	}); allocs > 0 {
		t.Fatal(allocs)
	}
}

// Without cgo, these go through the hooks that purego gives the runtime.
func TestProcessCalls(t *testing.T) {
	t.Setenv("CHECKS", "1")
	check(syscall.Setegid(os.Getegid()))
}
