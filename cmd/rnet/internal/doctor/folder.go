package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/rsock-go/rnet/cmd/rnet/internal/locate"
	"github.com/rsock-go/rnet/internal/leaf/settings"
)

const (
	usualFolder = "/run/rnet"
	// maxFolderNames bounds how much of a folder is read.
	maxFolderNames = 1 << 16
)

func ownFolder() string {
	path, _ := settings.SHMDir.Read() // any text is a path
	return path
}

// checkFolder says what this user can do in the folder of RNET_SHM_DIR. A fault
// there fails no dial or listen, so it is a warning.
func (r *Report) checkFolder(path string) {
	warn := func(fault string, fix ...string) {
		r.problem(environmentCheck, Warn, SharedFolder, fmt.Sprintf("%s=%q: %s", settings.SHMDir.Name, path, fault), fix...)
	}
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		err = syscall.ENOTDIR
	}
	var errListen error
	if err == nil {
		err, errListen = folderAccess(path)
	}
	word, who := shellWord(path), userName(os.Geteuid())
	switch {
	case errors.Is(err, fs.ErrNotExist):
		warn("the folder is missing", fmt.Sprintf("sudo install -d -m 750 -o %d -g %d %s  # on the host", os.Geteuid(), os.Getegid(), word), mountFix(path))
	case errors.Is(err, fs.ErrPermission) && info == nil:
		warn(who+" may not enter a folder above it", "namei -l "+word+"  # shows which")
	case errors.Is(err, fs.ErrPermission):
		warn(fmt.Sprintf("%s may not read the folder (%s), and so can neither dial nor listen through it", who, ownership(info)),
			fmt.Sprintf("sudo setfacl -m u:%d:rx %s  # rwx for a server; or run in a group that has that", os.Geteuid(), word))
	case err != nil:
		if failure, ok := errors.AsType[*fs.PathError](err); ok {
			err = failure.Err
		}
		warn(err.Error(), "export "+settings.SHMDir.Name+"=FOLDER  # one that both ends mount")
	case errors.Is(errListen, syscall.EROFS):
		warn("the folder is read-only, so programs here can dial through it but not listen", "# for a server, mount it without :ro or readOnly")
	case errListen != nil:
		warn(fmt.Sprintf("%s may not write to the folder (%s), and so can dial through it but not listen", who, ownership(info)),
			fmt.Sprintf("sudo setfacl -m u:%d:rwx %s  # only for a server; or run in a group that has that", os.Geteuid(), word))
	default:
		r.passVariable(settings.SHMDir.Name, fmt.Sprintf("is a folder (%s) through which this user can dial and listen", ownership(info)))
	}
}

func mountFix(path string) string {
	return fmt.Sprintf("# Docker: -v %s -e %s; Kubernetes: a hostPath volume", shellWord(path+":"+path), settings.SHMDir.Name+"="+shellWord(path))
}

// shareFolder says what a server in another namespace and this process lack for
// shm, as the end of a sentence, and how to give it to them.
func shareFolder(server locate.Server) (detail string, fix []string) {
	export := func(path, where string) string {
		return "export " + settings.SHMDir.Name + "=" + shellWord(path) + "  # " + where
	}
	ours, theirs := ownFolder(), settings.Trim(server.Process.Getenv(settings.SHMDir.Name))
	isTheirs := func(path string) bool {
		here, errHere := os.Stat(path)
		there, errThere := server.Process.Stat(theirs)
		return errHere == nil && errThere == nil && os.SameFile(here, there)
	}
	if !filepath.IsAbs(theirs) {
		theirs = "" // only the server knows what it made of it
	}
	switch closed, _ := folderAccess(ours); {
	case ours != "" && closed != nil && (theirs == "" || isTheirs(ours)):
		detail, fix = ". This end cannot use its folder", []string{"# see " + settings.SHMDir.Name + " above"}
	case server.Process == 0 && slices.Contains(listedInFolder(ours), server.Address):
		detail, fix = ". This end's folder lists its address", nil
	case theirs != "" && isTheirs(ours):
		detail, fix = ". Both ends have the same folder", nil
	case theirs != "" && isTheirs(theirs):
		detail, fix = ". It shares the folder "+theirs+", and this end does not", []string{export(theirs, "here")}
	case theirs != "":
		detail = ". It shares its folder " + theirs + ", and this end has another or none"
		fix = []string{export("FOLDER", "here: the one that the server has mounted there")}
	case ours != "":
		detail, fix = ". It must share this end's folder", []string{export(ours, "at the server, and restart it"), mountFix(ours)}
	default:
		owner := "SERVER_UID"
		if server.UID != locate.UnknownUser && !locate.IsUnmapped(server.UID) {
			owner = strconv.Itoa(server.UID)
		}
		detail, fix = ". shm needs a folder that both ends share", []string{
			fmt.Sprintf("sudo mkdir -m 750 %[1]s && sudo chown %s:%d %[1]s  # on the host; the owner may listen, and the group may dial", usualFolder, owner, os.Getegid()),
			export(usualFolder, "at both ends, and restart the server"), mountFix(usualFolder),
		}
	}
	if !server.OffersSHM {
		detail += ". The server does not listen on shm at all"
		fix = append([]string{"# the server must listen with rnet, or be built by rnet go, and allow shm"}, fix...)
	}
	return detail, fix
}

// listedInFolder returns the addresses that the names in a shared folder give.
// The listener of one may have ended.
func listedInFolder(path string) (addrs []netip.AddrPort) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() { // to open a FIFO would block
		return nil
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(maxFolderNames)
	for _, name := range names {
		_, text, _ := strings.Cut(strings.TrimSuffix(name, ".bare"), "@")
		if addr, err := netip.ParseAddrPort(text); err == nil && strings.HasPrefix(name, "rnet-") {
			addrs = append(addrs, addr)
		}
	}
	slices.SortFunc(addrs, netip.AddrPort.Compare)
	return slices.Compact(addrs)
}
