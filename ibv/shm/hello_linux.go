package shm

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/ibv/internal/limit"
)

const (
	helloMagic       = "rnet-shm"
	helloSize        = 12
	maxHelloSize     = 256
	helloDescriptors = 1
)

// The versions differ only in how memory is committed. 1 and 2 had another layout.
const (
	// sparseVersion takes pages as they are touched, and gives them back.
	sparseVersion = 3
	// committedVersion takes pages ahead of use, and lets nobody punch them out.
	committedVersion = 4
)

type versions struct{ oldest, newest uint8 }

var allVersions = versions{sparseVersion, committedVersion}

// A hello is the message of the rendezvous.
type hello struct {
	versions
	verdict verdict
	// spread is random. A dialer may use it to choose its source ports.
	spread uint8
	// subject is a site or a link, in the introduction.
	subject token
	need    need
}

// A verdict is the listener's answer to a dialer that has just arrived, or its
// reason for rejecting a request.
type verdict uint8

const (
	welcome verdict = iota
	refusedUser
	refusedLinks
	refusedDescriptors
	refusedResources
	refusedAddressSpace
	refusedMappings
	refusedFileSize
	refusedLockedMemory
	refusedCommit
	refusedWatches
	refusedHostFiles
	refusedConnections
	refusedPorts
	refusedBacklog
	refusedPair
	refusedDescriptorShare
	refusedAddressShare
	refusedMappingShare
	refusedMemoryShare
)

// unawaited is a bit of a refusal, which stands for [ibv.ErrUnawaited].
const unawaited verdict = 1 << 7

var verdictLimits = map[verdict]limit.Limit{
	refusedLinks: links, refusedDescriptors: limit.Descriptors, refusedAddressSpace: addressSpace,
	refusedMappings: mappings, refusedFileSize: fileSize, refusedLockedMemory: lockedMemory,
	refusedCommit: commitLimit, refusedWatches: epollWatches, refusedConnections: connections,
	refusedPorts: sourcePorts, refusedHostFiles: limit.HostFiles,
	refusedDescriptorShare: descriptorShare, refusedAddressShare: addressShare,
	refusedMappingShare: mappingShare, refusedMemoryShare: memoryShare,
}

func (v verdict) err() error {
	if v > unawaited {
		return fmt.Errorf("%w, and %w", (v &^ unawaited).err(), ibv.ErrUnawaited)
	}
	if what, ok := verdictLimits[v]; ok {
		return listenerShortOf(what)
	}
	switch v {
	case welcome:
		return nil
	case refusedUser:
		return fmt.Errorf("%w (the shm listener does not allow this user: %w)", unix.ECONNREFUSED, unix.EACCES)
	case refusedBacklog:
		return fmt.Errorf("%w (the shm listener's backlog is full)", &ibv.RejectError{})
	case refusedPair:
		return systemError("bind", unix.EADDRINUSE)
	default:
		return fmt.Errorf("%w (the shm listener is out of resources)", unix.ECONNREFUSED)
	}
}

// verdictOn returns what to tell a dialer about the listener's failure, if anything.
func verdictOn(err error) (v verdict, tell bool) {
	if shortage, ok := errors.AsType[*ibv.LimitError](err); ok {
		for v, what := range verdictLimits {
			if what.Name == shortage.Limit {
				return v, true
			}
		}
	}
	if errors.Is(err, unix.EACCES) && errors.Is(err, unix.ECONNREFUSED) { // as from admit
		return refusedUser, true
	}
	return refusedResources, errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.ENOBUFS)
}

func (h hello) encode() []byte {
	return slices.Concat([]byte(helloMagic), []byte{h.oldest, h.newest, byte(h.verdict), h.spread}, h.subject[:], []byte{byte(h.need)})
}

// refuse tells the dialer why the listener failed, where that is of use to it.
func (s *socket) refuse(why error, bits verdict) {
	if v, tell := verdictOn(why); tell {
		_ = s.send(hello{versions: allVersions, verdict: v | bits}.encode())
	}
}

// parseWelcome is parseHello, with a refusal as its error.
func parseWelcome(b []byte, spoken versions) (hello, error) {
	h, err := parseHello(b, spoken)
	if err == nil {
		err = h.verdict.err()
	}
	return h, err
}

// parseHello skips bytes past those it knows, which later versions may add.
func parseHello(b []byte, spoken versions) (hello, error) {
	if len(b) < helloSize || string(b[:len(helloMagic)]) != helloMagic {
		return hello{}, violation("its first message is not a hello")
	}
	h := hello{versions: versions{b[8], b[9]}, verdict: verdict(b[10]), spread: b[11]}
	if rest := b[helloSize+copy(h.subject[:], b[helloSize:]):]; len(rest) > 0 {
		h.need = need(rest[0])
	}
	if max(h.oldest, spoken.oldest) > min(h.newest, spoken.newest) {
		return hello{}, &versionError{ours: spoken, peers: h.versions}
	}
	return h, nil
}

// A versionError says that the two ends have no version in common.
type versionError struct{ ours, peers versions }

func (e *versionError) Error() string {
	return fmt.Sprintf("shm peer speaks versions %d to %d, and this end %d to %d: %v",
		e.peers.oldest, e.peers.newest, e.ours.oldest, e.ours.newest, e.Unwrap())
}

func (e *versionError) Unwrap() error { return unix.EPROTONOSUPPORT }

// Versions lets a stream report this as it does a peer of another version of its own.
func (e *versionError) Versions() (ourOldest, ourNewest, peersOldest, peersNewest uint8) {
	return e.ours.oldest, e.ours.newest, e.peers.oldest, e.peers.newest
}
