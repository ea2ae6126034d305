package folder

import (
	"crypto/sha256"
	"encoding/binary"
	"net/netip"
)

// DoorSize is the length of a [Door] in a greeting.
const DoorSize = len(token{}) + 16

// A Door is the socket at which a listener makes paths. Its name says where to look.
// Whoever may write to the folder could put a relay there, so the file decides.
type Door struct {
	token token
	file  fileID
}

// A fileID is the same through every mount, and no other file has it while the socket is open.
type fileID struct{ device, inode uint64 }

// Append adds [DoorSize] bytes to b.
func (d Door) Append(b []byte) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(append(b, d.token[:]...), d.file.device), d.file.inode)
}

// DecodeDoor reads what Append has written.
func DecodeDoor(b [DoorSize]byte) Door {
	file := b[len(token{}):]
	return Door{token(b[:]), fileID{binary.BigEndian.Uint64(file), binary.BigEndian.Uint64(file[8:])}}
}

// Addr is the door's address on shm, which no other door can be made to have.
func (d Door) Addr() netip.Addr {
	sum := sha256.Sum256(d.Append(nil))
	sum[0] = 0xfd
	return netip.AddrFrom16([16]byte(sum[:]))
}

// DialerAddr is the address on shm of a dialer whose TCP connection comes from source.
func DialerAddr(source netip.Addr) netip.Addr {
	ip := source.As16()
	ip[0] = 0xfd
	return netip.AddrFrom16(ip)
}

// An Entrance is a dialer's way to a door. It is an ibv.Venue.
type Entrance struct {
	Path string
	Door Door
}

// A Doorway is a door at its listener. It is an ibv.Venue.
type Doorway struct {
	Door Door
	path string
	// socket is negative once it has been given away.
	socket int
}
