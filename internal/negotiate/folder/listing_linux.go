package folder

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxListings bounds the folders whose signs are remembered.
	maxListings = 16
	// A change may leave a folder's time as it is, if the last was more recent than this.
	// The longer is for a file system that keeps whole seconds.
	fineTick, coarseTick = 50 * time.Millisecond, 2 * time.Second
)

// A listing is the signs in a folder. It does not change.
type listing struct {
	id      fileID
	changed unix.Timespec
	signs   map[netip.AddrPort][]sign
}

// list costs one system call for as long as the folder does not change.
func (f *Folders) list(path string) (*listing, error) {
	var stat unix.Stat_t
	now := time.Now()
	if err := unix.Stat(path, &stat); err != nil {
		return nil, folderError(path, err)
	}
	f.mu.Lock()
	known := f.listings[path]
	f.mu.Unlock()
	if known != nil && known.id == idOf(&stat) && known.changed == stat.Ctim {
		return known, nil
	}
	signs, err := readSigns(path)
	if err != nil {
		return nil, err
	}
	l, tick := &listing{idOf(&stat), stat.Ctim, signs}, fineTick
	if stat.Ctim.Nsec == 0 {
		tick = coarseTick
	}
	if now.Sub(time.Unix(stat.Ctim.Unix())).Abs() > tick {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.listings == nil || known == nil && len(f.listings) == maxListings {
			f.listings = map[string]*listing{}
		}
		f.listings[path] = l
	}
	return l, nil
}

func readSigns(path string) (map[netip.AddrPort][]sign, error) {
	d, err := openDir(path)
	if err != nil {
		return nil, err
	}
	defer d.close()
	names, err := d.names()
	signs := map[netip.AddrPort][]sign{}
	for _, name := range names {
		if s, ok := parseSign(name); ok {
			signs[s.addr] = append(signs[s.addr], s)
		}
	}
	return signs, err
}

// Signs returns those for dst, or an error if there is none.
func (f *Folders) Signs(path string, dst netip.AddrPort) (Signs, error) {
	l, err := f.list(path)
	if err != nil {
		return Signs{}, err
	} else if len(l.signs[dst]) == 0 {
		return Signs{}, ErrNoSign
	}
	return Signs{path, l.signs[dst]}, nil
}
