package folder

import (
	"net/netip"
	"sync"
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

// A listing is the signs in a folder at one time.
type listing struct {
	folders *Folders
	path    string
	id      fileID
	changed unix.Timespec
	// signs has their names by the text of their address. A dial parses only its own.
	signs map[string][]string
	// dead has the names that have refused a knock, which this process may be unable to remove.
	dead sync.Map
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
	l, blur := &listing{folders: f, path: path, id: idOf(&stat), changed: stat.Ctim, signs: signs}, fineTick
	if stat.Ctim.Nsec == 0 {
		blur = coarseTick
	}
	if now.Sub(time.Unix(stat.Ctim.Unix())).Abs() > blur {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.listings == nil || known == nil && len(f.listings) == maxListings {
			f.listings = map[string]*listing{}
		}
		f.listings[path] = l
	}
	return l, nil
}

func readSigns(path string) (map[string][]string, error) {
	d, err := openDir(path)
	if err != nil {
		return nil, err
	}
	defer d.close()
	names, err := d.names()
	signs := make(map[string][]string, len(names))
	for _, name := range names {
		if addr := addressIn(name); addr != "" {
			signs[addr] = append(signs[addr], name)
		}
	}
	return signs, err
}

// Signs returns those for dst, or an error if there is none.
func (f *Folders) Signs(path string, dst netip.AddrPort) (Signs, error) {
	l, err := f.list(path)
	if err != nil {
		return Signs{}, err
	}
	names := l.signs[dst.String()]
	if len(names) == 0 {
		return Signs{}, ErrNoSign
	}
	return Signs{l, names}, nil
}

// bury is for a name that has refused a knock. Its process has left others, for which no dial waits.
func (l *listing) bury(d dir, name string) {
	l.dead.Store(name, nil)
	if f := l.folders; unix.Unlinkat(d.fd, name, 0) == nil && f.sweeping.CompareAndSwap(false, true) {
		go func() {
			defer f.sweeping.Store(false)
			sweep(l.path)
		}()
	}
}
