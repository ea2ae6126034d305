package beacon

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/leaf/pollfile"
	"github.com/rsock-go/rnet/internal/leaf/ration"
)

// A Beacon answers for a process while that has something to say. It then holds a
// sleeping goroutine and two descriptors: the bell, which is the reading end of a pipe,
// and the board, a memory file whose name says where the bell is.
//
// A watcher opens both through /proc and writes a byte to the bell. The beacon puts an
// answer on the board, and wipes that when the last watcher has closed the bell. So it
// never waits for a watcher, and holds one answer however many there are.
type Beacon struct {
	conns iter.Seq[Conn]

	mu    sync.Mutex
	users int
	lit   *post // nil with no users, or if there was no room
}

type post struct {
	bell  pollfile.File
	board *os.File
}

const (
	boardPrefix = "rnet-conns:"
	boardName   = boardPrefix + "%d:%d:%d" // version, the bell's descriptor and inode
	// bellMode tells a bell from any other pipe. Only a pipe's owner can set it.
	bellMode    = unix.S_ISVTX | unix.S_IWUSR
	descriptors = 2
)

// A heading begins the board, and the answer follows. It is zero while there is none.
type heading struct{ Serial, Length, Omitted uint32 }

const headingSize = 12

// New returns a beacon that has no users. It ranges over conns with no lock held.
func New(conns iter.Seq[Conn]) *Beacon { return &Beacon{conns: conns} }

// Use counts users that have come, or gone if n is negative. The caller may hold any
// lock. A beacon that finds no descriptors tries again at the next call.
func (b *Beacon) Use(n int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch b.users += n; {
	case b.users == 0 && b.lit != nil:
		_, _ = b.lit.bell.Close(), b.lit.board.Close()
		ration.Descriptors.Give(descriptors)
		b.lit = nil
	case b.users > 0 && b.lit == nil && ration.Descriptors.Take(descriptors):
		var err error
		if b.lit, err = openPost(); err != nil {
			ration.Descriptors.Give(descriptors)
			return
		}
		go b.lit.serve(b.conns)
	}
}

func openPost() (*post, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, err
	}
	_ = unix.Close(ends[1])
	// At their first size, the bells of a thousand processes would use up their user's pipe-user-pages-soft.
	_, _ = unix.FcntlInt(uintptr(ends[0]), unix.F_SETPIPE_SZ, 1)
	bell, err := pollfile.New(ends[0], "bell")
	if err != nil {
		return nil, err
	}
	var pipe unix.Stat_t
	var board int
	if err = errors.Join(unix.Fchmod(ends[0], bellMode), unix.Fstat(ends[0], &pipe)); err == nil {
		board, err = memoryFile(fmt.Sprintf(boardName, version, ends[0], pipe.Ino))
	}
	if err != nil {
		_ = bell.Close()
		return nil, err
	}
	return &post{bell, os.NewFile(uintptr(board), "board")}, nil
}

// serve takes no lock within Raw.Read, which Close waits for.
func (p *post) serve(conns iter.Seq[Conn]) {
	var rings [256]byte
	var rung, posted bool
	var serial uint32
	listen := func(fd uintptr) bool {
		n, err := unix.Read(int(fd), rings[:])
		rung = n > 0
		return rung || err == nil && posted // a pipe with no writer reads as ended
	}
	for p.bell.Raw.Read(listen) == nil {
		if posted = rung; !rung {
			_ = p.board.Truncate(0)
			continue
		}
		if room := boardSize() - headingSize; room >= 0 {
			body, omitted := encode(conns, room)
			serial = max(serial+1, 1)
			_ = p.put(heading{serial, uint32(len(body)), uint32(omitted)}, body) // the watcher will say that none came
		}
	}
}

// boardSize keeps a watcher from drawing SIGXFSZ on the process.
func boardSize() int {
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_FSIZE, &limit)
	return int(min(limit.Cur, headingSize+maxAnswer))
}

// put writes the heading last. One who reads the same before and after has read that answer whole.
func (p *post) put(h heading, body []byte) error {
	if err := p.board.Truncate(0); err != nil {
		return err
	}
	if _, err := p.board.WriteAt(body, headingSize); err != nil {
		return err
	}
	encoded, _ := binary.Append(nil, binary.NativeEndian, h)
	_, err := p.board.WriteAt(encoded, 0)
	return err
}
