package doctor

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const (
	deviceClass = "sys/class/infiniband"
	verbsClass  = "sys/class/infiniband_verbs"
	// The kernel fills a GID table from the front, so a long gap is its end.
	maxGIDGap = 128
)

// A Device is an RDMA device as sysfs shows it.
type Device struct {
	Name string `json:"name"`
	// Software says that no hardware is behind it, as with Soft-RoCE.
	Software bool `json:"software"`
	// IWARP says that only network rdma uses it.
	IWARP    bool   `json:"iwarp,omitempty"`
	Driver   string `json:"driver,omitempty"`
	Board    string `json:"board,omitempty"`
	Firmware string `json:"firmware,omitempty"`
	NUMANode string `json:"numaNode,omitempty"`
	// Node is its file in /dev/infiniband.
	Node  string `json:"node,omitempty"`
	Ports []Port `json:"ports"`

	// softRoCEOn is the interface under a Soft-RoCE device.
	softRoCEOn string
}

// Kind says whether figures from the device are an adapter's.
func (d Device) Kind() string {
	if d.Software {
		return "software device"
	}
	return "adapter"
}

func (d Device) protocol() string {
	if d.IWARP {
		return "iWARP"
	}
	return ""
}

// recreateFix is the fix, if any, that a device needs after its interface was down.
// Soft-RoCE makes no connections from then on, though its port is active.
func (d Device) recreateFix() []string {
	if d.softRoCEOn == "" {
		return nil
	}
	return []string{fmt.Sprintf("sudo rdma link delete %[1]s && sudo rdma link add %[1]s type rxe netdev %[2]s  # once the interface has been down",
		shellWord(d.Name), shellWord(d.softRoCEOn))}
}

// A Port is one of a device's links.
type Port struct {
	Number        int    `json:"number"`
	State         string `json:"state"`
	PhysicalState string `json:"physicalState"`
	LinkLayer     string `json:"linkLayer"`
	Rate          string `json:"rate"`
	// MTU is RDMA's own. It is zero if the device cannot be opened.
	MTU        int         `json:"mtu,omitempty"`
	GIDs       []GID       `json:"gids"`
	Interfaces []Interface `json:"interfaces"`
}

// A GID is an entry of a port's address table.
type GID struct {
	Index     int        `json:"index"`
	Address   netip.Addr `json:"address"`
	Type      string     `json:"type,omitempty"`
	Interface string     `json:"interface,omitempty"`
}

func (p Port) active() bool { return p.State == "ACTIVE" }

// address returns one that peers can dial, IPv4 for choice. Every interface has
// an IPv6 link-local address, which shows nothing about its set-up.
func (p Port) address() (best netip.Addr) {
	for _, i := range p.Interfaces {
		for _, addr := range i.Addresses {
			if i.Up && addr.Is4() {
				return addr
			} else if i.Up && !best.IsValid() && !addr.IsLinkLocalUnicast() {
				best = addr
			}
		}
	}
	return best
}

func (h host) devices() []Device {
	devices := []Device{}
	for _, name := range h.list(deviceClass) {
		dir := filepath.Join(deviceClass, name)
		d := Device{Name: name, Board: h.read(dir, "board_id"), Firmware: h.read(dir, "fw_ver")}
		description := h.read(dir, "node_desc")
		d.Software = !h.exists(dir, "device") || description == "rxe" || strings.HasPrefix(description, "Software iWARP")
		d.IWARP = strings.HasSuffix(h.read(dir, "node_type"), "RNIC")
		if description == "rxe" {
			d.softRoCEOn = h.read(dir, "parent")
		}
		if driver, err := os.Readlink(h.path(dir, "device/driver")); err == nil {
			d.Driver = filepath.Base(driver)
		}
		if node := h.read(dir, "device/numa_node"); node != "-1" {
			d.NUMANode = node
		}
		for _, node := range h.list(verbsClass) {
			if h.read(verbsClass, node, "ibdev") == name {
				d.Node = node
			}
		}
		for _, port := range h.list(dir, "ports") {
			if number, err := strconv.Atoi(port); err == nil {
				d.Ports = append(d.Ports, h.port(dir, number))
			}
		}
		h.queryMTUs(&d)
		devices = append(devices, d)
	}
	return devices
}

func (h host) port(deviceDir string, number int) Port {
	dir := filepath.Join(deviceDir, "ports", strconv.Itoa(number))
	named := func(file string) string { // as in "4: ACTIVE"
		_, name, _ := strings.Cut(h.read(dir, file), ": ")
		return name
	}
	p := Port{
		Number: number, State: named("state"), PhysicalState: named("phys_state"),
		LinkLayer: h.read(dir, "link_layer"), Rate: h.read(dir, "rate"),
	}
	// Soft-RoCE names its parent, and RoCE and iWARP each GID's interface.
	names := []string{h.read(deviceDir, "parent")}
	for index, gap := 0, 0; gap < maxGIDGap; index++ {
		entry := strconv.Itoa(index)
		addr, err := netip.ParseAddr(h.read(dir, "gids", entry))
		// An unused InfiniBand entry holds the subnet's prefix alone.
		if raw := addr.As16(); err != nil || addr.IsUnspecified() || p.LinkLayer == "InfiniBand" && [8]byte(raw[8:]) == [8]byte{} {
			gap++
			continue
		}
		gid := GID{index, addr.Unmap(), h.read(dir, "gid_attrs/types", entry), h.read(dir, "gid_attrs/ndevs", entry)}
		p.GIDs, names, gap = append(p.GIDs, gid), append(names, gid.Interface), 0
	}
	// IP over InfiniBand hangs its interfaces on the same PCI function.
	for _, name := range h.list(deviceDir, "device/net") {
		if h.read(deviceDir, "device/net", name, "dev_port") == strconv.Itoa(number-1) {
			names = append(names, name)
		}
	}
	for _, i := range h.interfaces {
		if slices.Contains(names, i.Name) {
			p.Interfaces = append(p.Interfaces, i)
		}
	}
	return p
}

// queryMTUs asks the device, since sysfs does not show them.
func (h host) queryMTUs(d *Device) {
	if h.verbs == nil || h.tryNode(d.Node) != nil {
		return
	}
	opened, err := h.verbs.OpenDevice(d.Name)
	if err != nil {
		return
	}
	defer opened.Release()
	for i := range d.Ports {
		if attr, err := opened.QueryPort(d.Ports[i].Number); err == nil {
			d.Ports[i].MTU = attr.MTU
		}
	}
}

// tryNode opens a device file, which also meets a container's device rules.
func (h host) tryNode(name string) error {
	f, err := os.OpenFile(h.path("dev/infiniband", name), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return f.Close()
}
