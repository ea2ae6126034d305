package kills

import (
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/child"
	"github.com/rsock-go/rnet/internal/test/leakcheck"
	"github.com/rsock-go/rnet/internal/test/testbed"
)

const (
	// roleVariable makes the test binary a victim: "dial|listen NUMBER ADDRESS SEED".
	roleVariable = "RNET_TEST_VICTIM"
	// dialers is how many connections a victim has at a time.
	dialers = 3
)

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		playVictim(role)
	}
	if os.Getenv(peerVariable) != "" {
		if err := playPeer(); err != nil {
			fmt.Fprintln(os.Stderr, "peer:", err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	if testbed.AdapterPromised() {
		return // nothing here uses an adapter
	}
	leakcheck.Main(m)
}

// playVictim runs until it is killed, or its parent is. The parent never breaks
// a connection, so any error is the end.
func playVictim(role string) {
	must := func(err error) {
		if err != nil {
			fmt.Fprintln(os.Stderr, "victim:", err)
			os.Exit(1)
		}
	}
	var verb, address string
	var number int
	_, err := fmt.Sscan(role, &verb, &number, &address, seed)
	must(err)
	if verb == "listen" {
		ln, err := rnet.Listen("shm", address)
		must(err)
		address = ln.Addr().String()
		go serve(ln, func(conn net.Conn) {
			o, err := readOrder(conn)
			must(err)
			must(respond(conn, o, func(int) {}))
		})
	}
	must(child.Send(child.Parent(), address))
	for i := 0; verb == "dial" && i < dialers; i++ {
		go func() {
			for dice := dice(number, i); ; {
				conn, err := rnet.Dial("shm", address)
				must(err)
				must(request(conn, newOrder(number, dice), func(int) {}))
			}
		}()
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(1)
}

// A victim is the survivor's view of a child process.
type victim struct {
	*child.Process
	address string
	// doomed is set just before the kill. Until then nothing may fail.
	doomed atomic.Bool
	// dueForKill is closed when awaited has counted down to zero.
	awaited    atomic.Int64
	dueForKill chan struct{}
}

func (v *victim) progress(n int) {
	if left := v.awaited.Add(int64(-n)); left <= 0 && left+int64(n) > 0 {
		close(v.dueForKill)
	}
}

func (v *victim) start(verb string, number int, address string) (err error) {
	role := fmt.Sprintf("%s=%s %d %s %d", roleVariable, verb, number, address, *seed)
	if v.Process, err = child.Start(child.Command(role, "GORACE=halt_on_error=1")); err != nil {
		return err
	}
	if v.address, err = child.Receive[string](v.Channel); err != nil {
		return v.kill()
	}
	return nil
}

// kill fails if the victim had already ended.
func (v *victim) kill() error {
	v.doomed.Store(true)
	v.Kill()
	err := v.Cmd.Wait()
	if v.Cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
		return fmt.Errorf("the victim ended by itself: %w", err)
	}
	return nil
}
