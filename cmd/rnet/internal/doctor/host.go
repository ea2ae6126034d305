package doctor

import (
	"cmp"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/rdmacore"
)

// A host is what the doctor examines.
type host struct {
	// root holds sys, proc, dev and etc.
	root       string
	interfaces []Interface
	// verbs is the loaded libraries, or nil with the reason in verbsErr.
	verbs    ibv.DeviceOpener
	verbsErr error
	// messageTimeout is how long a transfer waits for each message.
	messageTimeout time.Duration
}

// An Interface is a network interface of this namespace.
type Interface struct {
	Name      string       `json:"name"`
	Up        bool         `json:"up"`
	MTU       int          `json:"mtu"`
	Addresses []netip.Addr `json:"addresses"`
}

func thisHost() host {
	h := host{root: "/", messageTimeout: 10 * time.Second}
	if provider, err := rdmacore.New(); err != nil {
		h.verbsErr = err
	} else {
		h.verbs = provider
	}
	interfaces, _ := net.Interfaces() // without them, each port reports that it has none
	for _, i := range interfaces {
		found := Interface{Name: i.Name, Up: i.Flags&net.FlagUp != 0, MTU: i.MTU}
		addrs, _ := i.Addrs()
		for _, addr := range addrs {
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
				found.Addresses = append(found.Addresses, prefix.Addr())
			}
		}
		h.interfaces = append(h.interfaces, found)
	}
	return h
}

func (h host) path(parts ...string) string { return filepath.Join(h.root, filepath.Join(parts...)) }

// read returns a file's text, or nothing: sysfs refuses to read what is unset.
func (h host) read(parts ...string) string {
	content, _ := os.ReadFile(h.path(parts...))
	return strings.TrimSpace(string(content))
}

func (h host) list(parts ...string) []string {
	entries, _ := os.ReadDir(h.path(parts...))
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}

func (h host) exists(parts ...string) bool {
	_, err := os.Stat(h.path(parts...))
	return err == nil
}

// field returns the rest of a file's first line that starts with key.
func (h host) field(file, key string) string {
	for line := range strings.Lines(h.read(file)) {
		if rest, found := strings.CutPrefix(line, key); found {
			return strings.Trim(rest, " \t\n:\"")
		}
	}
	return ""
}

// memlock returns the soft limit in bytes, unless there is none.
func (h host) memlock() (limit int64, limited bool) {
	soft, _, _ := strings.Cut(h.field("proc/self/limits", "Max locked memory"), " ")
	limit, err := strconv.ParseInt(soft, 10, 64)
	return limit, err == nil
}

// mayLockAnything reports whether the process has CAP_IPC_LOCK, which frees it
// from memlock.
func (h host) mayLockAnything() bool {
	const ipcLock = 1 << 14
	capabilities, _ := strconv.ParseUint(h.field("proc/self/status", "CapEff"), 16, 64)
	return capabilities&ipcLock != 0
}

// libraries returns the file names of the loaded libraries, which hold their versions.
func (h host) libraries() []string {
	var names []string
	for line := range strings.Lines(h.read("proc/self/maps")) {
		if name := filepath.Base(strings.TrimSpace(line)); strings.HasPrefix(name, "libibverbs.") || strings.HasPrefix(name, "librdmacm.") {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (h host) installCommand() string {
	family := h.field("etc/os-release", "ID=") + " " + h.field("etc/os-release", "ID_LIKE=")
	switch {
	case strings.Contains(family, "fedora"), strings.Contains(family, "rhel"):
		return "sudo dnf install libibverbs librdmacm"
	case strings.Contains(family, "suse"):
		return "sudo zypper install libibverbs librdmacm1"
	case strings.Contains(family, "arch"):
		return "sudo pacman -S rdma-core"
	}
	return "sudo apt-get install libibverbs1 librdmacm1 ibverbs-providers"
}

// System names the program and what it runs on.
type System struct {
	Version  string `json:"version"`
	Go       string `json:"go"`
	Platform string `json:"platform"`
	OS       string `json:"os,omitempty"`
	Kernel   string `json:"kernel,omitempty"`
	CPU      string `json:"cpu,omitempty"`
	CPUs     int    `json:"cpus"`
}

// ThisSystem describes the running program.
func ThisSystem() System { return host{root: "/"}.system() }

func (h host) system() System {
	var version string
	if build, ok := debug.ReadBuildInfo(); ok {
		version = build.Main.Version
	}
	return System{
		Version: cmp.Or(version, "(devel)"), Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH,
		OS: h.field("etc/os-release", "PRETTY_NAME="), Kernel: h.read("proc/sys/kernel/osrelease"),
		CPU: h.field("proc/cpuinfo", "model name"), CPUs: runtime.NumCPU(),
	}
}
