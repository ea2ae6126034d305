package conns

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/internal/beacon"
)

// maxBeacons is how many a process can have: the library's, that of rnet go, and those
// of plugins or other major versions.
const maxBeacons = 4

// A process is an open /proc/PID. That stays the process's, even if its id is used again.
type process struct {
	Process
	folder int
	// exited says that it waits to be reaped. Linux may give its files to root then.
	stopped, exited bool
}

func openProcess(pid int) (*process, error) {
	folder, err := unix.Open("/proc/"+strconv.Itoa(pid), unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("open", err)
	}
	p := &process{Process: Process{PID: pid}, folder: folder}
	if err := p.readStatus(); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *process) close() { _ = unix.Close(p.folder) }

func (p *process) open(name string) (*os.File, error) {
	fd, err := unix.Openat(p.folder, name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

var unescapeName = strings.NewReplacer(`\n`, "\n", `\\`, `\`)

// readStatus reads status, which unlike stat and cmdline waits for no lock of the process's.
func (p *process) readStatus() error {
	file, err := p.open("status")
	if err != nil {
		return err
	}
	defer file.Close()
	status, err := io.ReadAll(file)
	for line := range strings.Lines(string(status)) {
		switch key, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":\t"); key {
		case "Name":
			p.Name = unescapeName.Replace(value)
		case "State":
			p.stopped, p.exited = strings.HasPrefix(strings.ToUpper(value), "T"), strings.HasPrefix(value, "Z")
		case "Uid":
			if ids := strings.Fields(value); len(ids) > 1 {
				p.UID, _ = strconv.Atoi(ids[1])
			}
		}
	}
	return err
}

// A markedSocket is one that rnet has made.
type markedSocket struct {
	beacon.Mark
	marked time.Time
	entry  string // in /proc/PID/fd
}

// holdings are rnet's part of a process's descriptors.
type holdings struct {
	sockets map[uint64]markedSocket // by inode
	boards  []string
}

// holdingsIn goes through an open /proc/PID/fd. It follows only the links to sockets,
// since any other may lead to a file system that hangs.
func holdingsIn(folder *os.File) (holdings, error) {
	held, dir := holdings{sockets: map[uint64]markedSocket{}}, int(folder.Fd())
	entries, err := folder.Readdirnames(0)
	var link [128]byte
	for _, entry := range entries {
		n, err := unix.Readlinkat(dir, entry, link[:])
		if errors.Is(err, os.ErrPermission) {
			return held, err
		} else if err != nil {
			continue
		}
		var file unix.Stat_t
		switch target := string(link[:n]); {
		case beacon.IsBoard(target) && len(held.boards) < maxBeacons && isWritable(dir, entry):
			held.boards = append(held.boards, entry)
		case strings.HasPrefix(target, "socket:[") && unix.Fstatat(dir, entry, &file, 0) == nil:
			if mark, ok := beacon.MarkOf(&file); ok {
				held.sockets[file.Ino] = markedSocket{mark, time.Unix(file.Ctim.Unix()), entry}
			}
		}
	}
	return held, err
}

// isWritable tells a board's owner from a watcher, which has it open for reading while it asks.
func isWritable(dir int, entry string) bool {
	var link unix.Stat_t
	return unix.Fstatat(dir, entry, &link, unix.AT_SYMLINK_NOFOLLOW) == nil && link.Mode&unix.S_IWUSR != 0
}

func isStillOpen(folder *os.File, entry string, inode uint64) bool {
	var link [64]byte
	n, err := unix.Readlinkat(int(folder.Fd()), entry, link[:])
	return err == nil && string(link[:n]) == fmt.Sprintf("socket:[%d]", inode)
}

// hasLink reports whether the process maps the memory of an shm link, of any release.
func (p *process) hasLink() bool {
	maps, err := p.open("maps")
	if err != nil {
		return false
	}
	defer maps.Close()
	for lines := bufio.NewScanner(maps); lines.Scan(); {
		if strings.HasSuffix(lines.Text(), " /memfd:rnet-shm (deleted)") {
			return true
		}
	}
	return false
}

// notes are none if they cannot be read, which leaves each reason its class.
func (p *process) notes() map[beacon.NoteID]string {
	maps, err := p.open("maps")
	if err != nil {
		return nil
	}
	defer maps.Close()
	return beacon.ReadNotes(maps)
}
