package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/rsock-go/rnet/internal/leaf/settings"
	"github.com/rsock-go/rnet/internal/leaf/units"
)

const (
	// Below leastMemlock hardly a connection fits. With less than ampleMemory
	// the library makes its queues and segments small, and ampleMemlock yields that.
	leastMemlock = 1 << 20
	ampleMemory  = 64 << 20
	ampleMemlock = 66 << 20
)

var memlockFix = []string{
	"sudo prlimit --pid $$ --memlock=unlimited  # this shell",
	`echo "$USER - memlock unlimited" | sudo tee /etc/security/limits.d/rdma.conf  # later logins`,
	"# systemd: LimitMEMLOCK=infinity; Docker: --ulimit memlock=-1",
}

// Examine checks this host. It changes nothing, and sends nothing to another.
func Examine(ctx context.Context) *Report { return thisHost().examine(ctx) }

// An examination is one run of the checks.
type examination struct {
	host
	*Report
}

func (h host) examine(ctx context.Context) *Report {
	e := examination{h, &Report{System: h.system(), Devices: h.devices(), Working: []string{}}}
	e.checkEnvironment()
	if errors.Is(h.verbsErr, errors.ErrUnsupported) {
		e.problem("libraries", Fail, Unsupported, h.verbsErr.Error(),
			"go install github.com/rsock-go/rnet/cmd/rnet@latest  # on linux/amd64 or linux/arm64")
	} else {
		e.checkRDMA(ctx)
	}
	e.checkLoopback(ctx)
	return e.Report
}

func (e examination) checkRDMA(ctx context.Context) {
	if e.verbsErr != nil {
		e.problem("libraries", Fail, NoLibrary, e.verbsErr.Error(), e.installCommand())
	} else {
		e.pass("libraries", cmp.Or(strings.Join(e.libraries(), ", "), "loaded"))
	}
	if len(e.Devices) == 0 {
		e.explainNoDevice()
		return
	}
	e.checkModules()
	reachable := e.checkAccess()
	var shortage error
	for _, d := range e.Devices {
		if !e.checkKind(d) {
			continue
		}
		for _, p := range d.Ports {
			if e.checkPort(d, p) && slices.Contains(reachable, d.Name) {
				shortage = cmp.Or(e.checkTransfer(ctx, d, p), shortage)
			}
		}
	}
	e.checkMemlock(shortage)

	// One working port is enough, and many adapters have a spare.
	for i, f := range e.Findings {
		if f.Status == Fail && f.Check != environmentCheck && e.Works("rdma") {
			e.Findings[i].Status = Warn
		}
	}
}

// adapterModules are the RDMA modules that go with a PCI driver.
var adapterModules = map[string]string{
	"mlx5_core": "mlx5_ib", "mlx4_core": "mlx4_ib", "ice": "irdma", "bnxt_en": "bnxt_re", "qede": "qedr", "cxgb4": "iw_cxgb4",
}

func (e examination) explainNoDevice() {
	var fix []string
	for _, driver := range e.list("sys/bus/pci/drivers") {
		isAddress := func(entry string) bool { return strings.Contains(entry, ":") }
		if module, known := adapterModules[driver]; known && slices.ContainsFunc(e.list("sys/bus/pci/drivers", driver), isAddress) {
			fix = append(fix, fmt.Sprintf("sudo modprobe -a %s rdma_ucm  # for the %s card of this host", module, driver))
		}
	}
	name := "INTERFACE"
	if i := slices.IndexFunc(e.interfaces, func(i Interface) bool {
		return i.Up && slices.ContainsFunc(i.Addresses, netip.Addr.IsGlobalUnicast)
	}); i >= 0 {
		name = shellWord(e.interfaces[i].Name)
	}
	fix = append(fix, "sudo modprobe -a rdma_rxe rdma_ucm && sudo rdma link add rxe0 type rxe netdev "+name+"  # Soft-RoCE, for trying things out")
	e.problem("devices", Fail, NoDevice, "no RDMA device in /"+deviceClass, fix...)
}

// checkModules goes by what a module provides, since it may be built in.
func (e examination) checkModules() {
	var missing []string
	if !e.exists(verbsClass) {
		missing = append(missing, "ib_uverbs")
	}
	if !e.exists("sys/class/misc/rdma_cm") && !e.exists("dev/infiniband/rdma_cm") {
		missing = append(missing, "rdma_ucm")
	}
	if len(missing) > 0 {
		e.problem("modules", Fail, NoModule, "not loaded: "+strings.Join(missing, ", "), "sudo modprobe -a "+strings.Join(missing, " "))
		return
	}
	e.pass("modules", "ib_uverbs, rdma_ucm")
}

// checkAccess returns the devices that this process can connect through.
func (e examination) checkAccess() (reachable []string) {
	if e.has(NoModule) {
		return nil
	}
	manager := e.checkNode("rdma_cm")
	for _, d := range e.Devices {
		if d.Node == "" {
			e.problem("access", Fail, NoNode, d.Name+" offers no verbs to programs", "sudo modprobe ib_uverbs")
			continue
		}
		if !e.checkNode(d.Node) || !manager || e.verbs == nil {
			continue
		}
		if names, _ := e.verbs.DeviceNames(); !slices.Contains(names, d.Name) {
			e.problem("libraries", Fail, NoDriver, "libibverbs has no driver for "+d.Name, e.installCommand())
			continue
		}
		reachable = append(reachable, d.Name)
	}
	return reachable
}

func (e examination) checkNode(name string) bool {
	path := "/dev/infiniband/" + name
	err := e.tryNode(name)
	switch {
	case err == nil:
		e.pass("access", path)
	case errors.Is(err, fs.ErrNotExist):
		e.problem("access", Fail, NoNode, path+" is missing",
			"sudo udevadm trigger --action=add", "# Docker: --device /dev/infiniband")
	default:
		e.problem("access", Fail, NoPermission, fmt.Sprintf("user %d cannot open %s: %v", os.Geteuid(), path, errors.Unwrap(err)),
			"sudo chmod a+rw "+shellWord(path), "# Docker: --device /dev/infiniband, not a volume")
	}
	return err == nil
}

// checkKind reports whether any set-up could make the device serve.
func (e examination) checkKind(d Device) bool {
	switch {
	case d.Driver == "efa":
		e.problem("devices", Fail, UnusableAdapter, d.Name+" is an EFA, which has no reliable-connected queue pairs",
			"# none: programs on this host use shm and TCP")
		return false
	case d.IWARP:
		e.problem("devices", Warn, IWARP, d.Name+" is iWARP, whose ports are TCP's own, so network tcp does not use it",
			"# dial and listen on network rdma, or give this command rdma://HOST:PORT")
	}
	return true
}

func portName(d Device, p Port) string { return fmt.Sprintf("%s port %d", d.Name, p.Number) }

// checkPort reports whether the port can be dialed.
func (e examination) checkPort(d Device, p Port) bool {
	name, link := portName(d, p), Interface{}
	if len(p.Interfaces) > 0 {
		link = p.Interfaces[0]
	}
	bringUp := "sudo ip link set " + shellWord(link.Name) + " up"
	infiniBand := p.LinkLayer == "InfiniBand"
	switch {
	case !p.active():
		fix := fmt.Sprintf("rdma link show %s/%d  # after checking the cable and the switch's port", shellWord(d.Name), p.Number)
		if infiniBand && p.State == "INIT" {
			fix = "sudo systemctl start opensm  # the fabric has no subnet manager"
		} else if !infiniBand && link.Name != "" && !link.Up {
			fix = bringUp
		}
		e.problem("port", Fail, PortDown, fmt.Sprintf("%s is %s (link %s)", name, p.State, p.PhysicalState), append([]string{fix}, d.recreateFix()...)...)
	case link.Name == "":
		fix := []string{"# Docker: --network host; Kubernetes: hostNetwork, or an SR-IOV or macvlan interface"}
		if infiniBand {
			fix = append([]string{"sudo modprobe ib_ipoib"}, fix...)
		}
		e.problem("address", Fail, NoInterface, name+" has no interface in this network namespace", fix...)
	case !p.address().IsValid():
		fix := "sudo ip address add ADDRESS/PREFIX dev " + shellWord(link.Name)
		if !link.Up {
			fix += " && " + bringUp
		}
		e.problem("address", Fail, NoAddress, fmt.Sprintf("%s has no usable IP address on %s", name, link.Name), fix)
	default:
		e.pass("port", fmt.Sprintf("%s is active at %v", name, p.address()))
		return true
	}
	return false
}

// checkMemlock lets a transfer overrule the limit, which root is not held to.
func (e examination) checkMemlock(shortage error) {
	limit, limited := e.memlock()
	low := limited && limit < leastMemlock
	// The variable, where it is set, sizes the library in place of the limit.
	chosen, _ := settings.MemoryLimit.Read() // checkEnvironment reports a bad one
	isChosen := chosen > 0
	switch {
	case shortage != nil:
		fix := memlockFix
		if isChosen {
			fix = append([]string{"unset RNET_MEMORY_LIMIT"}, fix...)
		}
		e.problem("memlock", Fail, MemlockLow, "too little locked memory for a transfer: "+shortage.Error(), fix...)
	case low && !e.Works("rdma"):
		e.problem("memlock", Fail, MemlockLow, units.ExactBytes(limit)+" of locked memory is too little for a connection", memlockFix...)
	case isChosen && chosen < ampleMemory:
		e.problem("memlock", Warn, MemlockSmall, "RNET_MEMORY_LIMIT of "+units.ExactBytes(chosen)+" makes queues and segments small", "unset RNET_MEMORY_LIMIT")
	case !limited:
		e.pass("memlock", "unlimited")
	case isChosen && chosen > limit && !e.mayLockAnything():
		e.problem("memlock", Warn, MemlockSmall, "RNET_MEMORY_LIMIT is over the "+units.ExactBytes(limit)+" of locked memory that the kernel allows", memlockFix...)
	case isChosen:
		e.pass("memlock", units.ExactBytes(chosen)+" by RNET_MEMORY_LIMIT")
	case limit < ampleMemlock:
		e.problem("memlock", Warn, MemlockSmall, units.ExactBytes(limit)+" of locked memory makes queues and segments small", memlockFix...)
	default:
		e.pass("memlock", units.ExactBytes(limit))
	}
}

// shellWord quotes a name for a command that the user will paste.
func shellWord(s string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:@"
	if strings.Trim(s, plain) == "" {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
