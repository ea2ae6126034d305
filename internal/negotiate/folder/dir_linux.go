package folder

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// maxNames bounds how much of a folder is read.
	maxNames = 1 << 16
	// backlog bounds the connections that wait at a socket.
	backlog = 4096
	// bindAttempts bounds the new starts after a sweep has taken a socket that was being made.
	bindAttempts = 3
	// anyone is the mode of a socket. It leaves the decision to the folder's own.
	anyone = 0o666
)

var (
	errNotSocket = errors.New("it is not a socket")
	errReplaced  = errors.New("another socket has taken its name")
	errNoProc    = errors.New("sockets in it are reached through /proc/self/fd, which is missing")
)

// A dir is an open folder.
type dir struct {
	*os.File
	fd int
}

func openDir(path string) (dir, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return dir{}, folderError(path, err)
	}
	return dir{os.NewFile(uintptr(fd), path), fd}, nil
}

func (d dir) close() { _ = d.Close() }

func folderError(path string, err error) error {
	return fmt.Errorf("cannot use the shared folder %s: %w", path, err)
}

// byDescriptor is a path that fits a socket's address, however long the file's own is.
func byDescriptor(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// explainProc is for the error of a call that was given such a path.
func explainProc(fd int, err error) error {
	if errors.Is(err, unix.ENOENT) && unix.Access(byDescriptor(fd), unix.F_OK) != nil {
		return errNoProc
	}
	return err
}

// names returns nothing the second time.
func (d dir) names() ([]string, error) {
	names, err := d.Readdirnames(maxNames)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return nil, folderError(d.Name(), failure.Err)
	} else if errors.Is(err, io.EOF) {
		err = nil
	}
	return names, err
}

func (d dir) remove(name string) { _ = unix.Unlinkat(d.fd, name, 0) }

// A node is a socket's file. It stays the same file whatever becomes of its name.
type node struct {
	fd int
	id fileID
}

// node follows no symbolic link, which could lead to any socket of this container.
func (d dir) node(name string) (node, error) {
	fd, err := unix.Openat(d.fd, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return node{}, err
	}
	var stat unix.Stat_t
	if err = unix.Fstat(fd, &stat); err == nil && stat.Mode&unix.S_IFMT != unix.S_IFSOCK {
		err = errNotSocket
	}
	if err != nil {
		_ = unix.Close(fd)
		return node{}, err
	}
	return node{fd, idOf(&stat)}, nil
}

func idOf(stat *unix.Stat_t) fileID {
	return fileID{uint64(stat.Dev), stat.Ino} //nolint:unconvert // it is narrower on MIPS
}

func (n node) close() { _ = unix.Close(n.fd) }

func openSocket(kind int) (int, error) {
	return unix.Socket(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
}

// connect never waits.
func (n node) connect(kind int) (int, error) {
	fd, err := openSocket(kind)
	if err != nil {
		return -1, err
	}
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: byDescriptor(n.fd)}); err != nil {
		_ = unix.Close(fd)
		return -1, explainProc(n.fd, err)
	}
	return fd, nil
}

// probe asks with the wrong type of socket, which does not wake a live owner. That gives EPROTOTYPE.
func (d dir) probe(name string) error {
	n, err := d.node(name)
	if err != nil {
		return err
	}
	defer n.close()
	fd, err := n.connect(unix.SOCK_DGRAM)
	if err == nil {
		_ = unix.Close(fd)
	}
	return err
}

// sweep removes the names of processes that have ended, as far as the folder allows.
func sweep(path string) {
	d, err := openDir(path)
	if err != nil {
		return
	}
	defer d.close()
	names, _ := d.names()
	live := map[string]bool{}
	for _, name := range names {
		socket, _, _ := strings.Cut(name, "@")
		if live[socket] || !isOurs(name) {
			continue
		}
		if err := d.probe(name); errors.Is(err, unix.ECONNREFUSED) {
			d.remove(name)
		} else {
			live[socket] = errors.Is(err, unix.EPROTOTYPE)
		}
	}
}

// listen makes a socket under the name of a new token.
func (d dir) listen() (fd int, door Door, err error) {
	for range bindAttempts {
		if fd, err = openSocket(unix.SOCK_SEQPACKET); err != nil {
			break
		}
		if door, err = d.bind(fd); err == nil {
			return fd, door, nil
		}
		if _ = unix.Close(fd); !errors.Is(err, unix.ENOENT) {
			break
		}
	}
	return -1, Door{}, folderError(d.Name(), err)
}

// bind gives the socket its name last. For a moment within the kernel's bind its
// file looks dead, and a sweep that has seen that may remove it at any later time.
func (d dir) bind(fd int) (Door, error) {
	t := newToken()
	unfinished := t.name() + newSuffix
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: byDescriptor(d.fd) + "/" + unfinished}); err != nil {
		return Door{}, explainProc(d.fd, err)
	}
	defer d.remove(unfinished)
	if err := unix.Listen(fd, backlog); err != nil {
		return Door{}, err
	}
	n, err := d.node(unfinished)
	if err != nil {
		return Door{}, err
	}
	defer n.close()
	if err := n.openToAnyone(fd); err != nil {
		return Door{}, err
	}
	return Door{t, n.id}, unix.Renameat(d.fd, unfinished, d.fd, t.name())
}

// openToAnyone first makes sure that n is the listening socket's own file. Whoever
// may write to the folder could have put another in its place.
func (n node) openToAnyone(listening int) error {
	fd, err := n.connect(unix.SOCK_SEQPACKET)
	if errors.Is(err, unix.EACCES) && unix.Chmod(byDescriptor(n.fd), unix.S_IWUSR) == nil { // the umask has shut even its owner out
		fd, err = n.connect(unix.SOCK_SEQPACKET)
	}
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err != nil || int(peer.Pid) != unix.Getpid() {
		return errReplaced
	}
	if own, _, err := unix.Accept4(listening, unix.SOCK_CLOEXEC); err == nil {
		closePassed(own)
	}
	// The entries of the folder's default ACL would outrank the mode, and need not allow writing.
	_ = unix.Removexattr(byDescriptor(n.fd), "system.posix_acl_access")
	return unix.Chmod(byDescriptor(n.fd), anyone)
}
