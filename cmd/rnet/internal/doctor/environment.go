package doctor

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/agext/levenshtein"

	"github.com/rsock-go/rnet/internal/leaf/settings"
	"github.com/rsock-go/rnet/internal/leaf/units"
)

const environmentCheck = "environment"

// Malformed describes the first variable that fails dials and listens, if any does.
func (r *Report) Malformed() string {
	for _, f := range r.Findings {
		if f.Check == environmentCheck && f.Status == Fail {
			return f.Detail
		}
	}
	return ""
}

// checkEnvironment says how the library reads each variable that is set.
func (r *Report) checkEnvironment() {
	allowed, _ := settings.Transports.Read()
	anyAllowed := func(transports ...string) bool {
		return runtime.GOOS == "linux" && slices.ContainsFunc(transports, func(t string) bool {
			return len(allowed) == 0 || slices.Contains(allowed, t)
		})
	}
	if names, ok := read(r, settings.Transports, true); ok {
		r.passVariable(settings.Transports.Name, "allows "+strings.Join(names, ", "))
	}
	if users, ok := read(r, settings.SHMUsers, anyAllowed("shm")); ok {
		r.passVariable(settings.SHMUsers.Name, "allows the user ids "+strings.Trim(fmt.Sprint(users), "[]"))
	}
	if path := ownFolder(); path != "" {
		r.checkFolder(path)
	}
	r.checkLimit(settings.MemoryLimit, anyAllowed("rdma"))
	r.checkLimit(settings.UnreadLimit, anyAllowed("shm", "rdma"))
	if adapter, ok := read(r, settings.Device, anyAllowed("rdma")); ok {
		r.checkAdapter(adapter)
	}
	if fabric, ok := read(r, settings.Fabric, anyAllowed("rdma")); ok {
		r.passVariable(settings.Fabric.Name, "maps "+strings.Trim(fmt.Sprint([]settings.Mapping(fabric)), "[]"))
	}
	if level, ok := read(r, settings.Log, anyAllowed("shm", "rdma")); ok && level == settings.LogOff {
		r.passVariable(settings.Log.Name, "logs nothing")
	} else if ok {
		r.passVariable(settings.Log.Name, "logs from level "+level.String()+" up")
	}
	r.checkNames()
}

// read returns a variable's value if it has a sound one, and reports a bad one.
func read[T any](r *Report, v settings.Variable[T], inUse bool) (T, bool) {
	value, err := v.Read()
	if err != nil && inUse {
		r.problem(environmentCheck, Fail, Environment, err.Error(), "unset "+v.Name)
	} else if err != nil {
		r.problem(environmentCheck, Warn, Environment, err.Error()+"; its transport is off for now", "unset "+v.Name)
	}
	return value, err == nil && v.IsSet()
}

func (r *Report) passVariable(name, meaning string) {
	r.pass(environmentCheck, fmt.Sprintf("%s=%q %s", name, os.Getenv(name), meaning))
}

func (r *Report) checkLimit(v settings.Variable[int64], inUse bool) {
	if limit, ok := read(r, v, inUse); ok && limit < leastMemlock {
		r.problem(environmentCheck, Warn, Environment,
			fmt.Sprintf("%s=%q is only %s", v.Name, os.Getenv(v.Name), units.ExactBytes(limit)), "export "+v.Name+"=512M  # or another size with a unit")
	} else if ok {
		r.passVariable(v.Name, "is "+units.ExactBytes(limit))
	}
}

func (r *Report) checkAdapter(a settings.Adapter) {
	for _, d := range r.Devices {
		if d.Name == a.Name && (a.Port == 0 || slices.ContainsFunc(d.Ports, func(p Port) bool { return p.Number == a.Port })) {
			r.passVariable(settings.Device.Name, "keeps RDMA to that adapter")
			return
		}
	}
	r.problem(environmentCheck, Warn, Environment,
		fmt.Sprintf("%s=%q names no adapter or port of this host, so nothing uses RDMA", settings.Device.Name, os.Getenv(settings.Device.Name)),
		"unset "+settings.Device.Name)
}

// checkNames leaves out the values, since a report is for sharing and they may
// be another program's secrets. RNET_TEST_ variables are for rnet's own tests.
func (r *Report) checkNames() {
	edits := levenshtein.NewParams().SubCost(2) // a deletion and an insertion
	for _, entry := range slices.Sorted(slices.Values(os.Environ())) {
		name, _, _ := strings.Cut(entry, "=")
		upper := strings.ToUpper(strings.TrimSpace(name))
		if runtime.GOOS == "windows" { // where names have no case
			name = strings.ToUpper(name)
		}
		if !strings.HasPrefix(upper, "RNET_") || strings.HasPrefix(name, "RNET_TEST_") || slices.Contains(settings.Names, name) {
			continue
		}
		nearest := slices.MinFunc(settings.Names, func(a, b string) int {
			return cmp.Compare(levenshtein.Distance(upper, a, edits), levenshtein.Distance(upper, b, edits))
		})
		r.problem(environmentCheck, Warn, UnknownVariable, fmt.Sprintf("rnet does not read %q; the nearest name is %s", name, nearest),
			"unset "+shellWord(name)+"  # and set "+nearest+", if that was meant")
	}
}
