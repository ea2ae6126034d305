package beacon

// A Mark is kept in the mode and the times of a socket's inode, for which Linux has no
// use. So it ends with the socket, and follows it to another process.
type Mark struct {
	// Reason is the class of a fallback: up to 11 lower-case letters and underscores.
	// It is empty for a connection that a [Beacon] describes.
	Reason string
	Note   NoteID
}

// A NoteID tells a process's notes apart, in 31 bits.
type NoteID uint32

// NoteOf returns the id of the text that has this hash.
func NoteOf(hash uint64) NoteID { return NoteID(hash >> 33) }
