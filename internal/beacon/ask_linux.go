package beacon

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

var (
	// ErrGone says that the beacon has gone out, with its last connection or its process.
	ErrGone = errors.New("the beacon is gone")

	errVersion = errors.New("it has another version of rnet")
)

// A watcher looks at the board after firstLook, and then ever less often.
const firstLook, slowestLook = 200 * time.Microsecond, 20 * time.Millisecond

// decoding has a place for each answer that is being read. More would only take memory.
var decoding = make(chan struct{}, runtime.GOMAXPROCS(0))

// IsBoard reports whether a descriptor whose link in /proc has this target is a beacon's.
func IsBoard(target string) bool {
	name, ok := memoryFileName(target)
	return ok && strings.HasPrefix(name, boardPrefix)
}

// Ask gets an answer from a beacon. folder is an open /proc/PID/fd, and entry is the
// board's name there.
func Ask(ctx context.Context, folder *os.File, entry string, patience time.Duration) (Answer, error) {
	var itsVersion, bellNumber int
	var bellInode uint64
	board, err := reopen(folder, entry, unix.O_RDONLY, func(target string, mode uint32) bool {
		name, _ := memoryFileName(target)
		_, _ = fmt.Sscanf(name, boardName, &itsVersion, &bellNumber, &bellInode)
		return IsBoard(target) && mode&unix.S_IFMT == unix.S_IFREG
	})
	if err != nil {
		return Answer{}, err
	}
	defer board.Close()
	if itsVersion != version {
		return Answer{}, errVersion
	}
	bell, err := reopen(folder, strconv.Itoa(bellNumber), unix.O_WRONLY, func(target string, mode uint32) bool {
		return target == fmt.Sprintf("pipe:[%d]", bellInode) && mode == unix.S_IFIFO|bellMode
	})
	if err != nil {
		return Answer{}, err
	}
	defer bell.Close()
	return await(ctx, board, int(bell.Fd()), patience)
}

func await(ctx context.Context, board *os.File, bell int, patience time.Duration) (Answer, error) {
	stale := headingOf(board)
	_, _ = unix.Write(bell, []byte{0}) // a full pipe has been rung
	deadline := time.Now().Add(patience)
	for pause := firstLook; ctx.Err() == nil; pause = min(2*pause, slowestLook) {
		time.Sleep(pause)
		late := time.Now().After(deadline)
		if h := headingOf(board); h.Serial != 0 && h != stale {
			if answer, err := read(board, h); !errors.Is(err, errOvertaken) {
				return answer, err
			}
		}
		polled := []unix.PollFd{{Fd: int32(bell)}}
		if _, _ = unix.Poll(polled, 0); polled[0].Revents&unix.POLLERR != 0 {
			return Answer{}, ErrGone
		}
		if late {
			return Answer{}, fmt.Errorf("it did not answer in %v", patience)
		}
	}
	return Answer{}, ctx.Err()
}

func headingOf(board *os.File) (h heading) {
	_ = binary.Read(io.NewSectionReader(board, 0, headingSize), binary.NativeEndian, &h)
	return h
}

// read copies the answer before it decodes any, since another watcher may soon ask for the next.
func read(board *os.File, h heading) (Answer, error) {
	if h.Length > maxAnswer {
		return Answer{}, errMalformed
	}
	came := time.Now()
	decoding <- struct{}{}
	defer func() { <-decoding }()
	body := make([]byte, h.Length)
	if _, err := board.ReadAt(body, headingSize); headingOf(board) != h {
		return Answer{}, errOvertaken
	} else if err != nil {
		return Answer{}, errMalformed
	}
	conns, err := decode(body)
	return Answer{conns, int(h.Omitted), came}, err
}

var errOvertaken = errors.New("the board changed while it was read")

// reopen opens what another process's descriptor refers to, if that is expected. The
// process may have put anything there, so the file is pinned and examined first.
func reopen(folder *os.File, entry string, access int, expected func(target string, mode uint32) bool) (*os.File, error) {
	pinned, err := unix.Openat(int(folder.Fd()), entry, unix.O_PATH|unix.O_CLOEXEC, 0)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return nil, ErrGone
	} else if err != nil {
		return nil, os.NewSyscallError("open", err)
	}
	defer unix.Close(pinned)
	path := "/proc/self/fd/" + strconv.Itoa(pinned)
	var file unix.Stat_t
	if target, err := os.Readlink(path); err != nil {
		return nil, err
	} else if unix.Fstat(pinned, &file) != nil || !expected(target, file.Mode) {
		return nil, ErrGone
	}
	fd, err := unix.Open(path, access|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("open", err)
	}
	return os.NewFile(uintptr(fd), path), nil
}
