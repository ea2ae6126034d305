package beacon

import (
	"bufio"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A note is a text in the names of empty memory files, which are mapped and then closed.
// Each part costs a page of address space, and no page of memory.
type note struct {
	id    NoteID
	parts [][]byte
}

const (
	noteName = "rnet-note:%d:%x:%d:" // version, id, part
	// partSize leaves room for noteName in the 249 bytes of a file's name.
	partSize = 224
	// notesForReason bounds each class by itself, so that one whose words keep changing
	// drives no other out.
	notesForReason = 64
	// replaceEvery keeps such words from costing each dial a mapping.
	replaceEvery = time.Second
)

// A shelf has the notes of one class, the one last used at the end.
type shelf struct {
	notes    []note
	replaced time.Time
}

var shelves = struct {
	sync.Mutex
	byReason map[string]*shelf
}{byReason: map[string]*shelf{}}

// Explain makes the mark's note say what why does, if there is room. It asks why only
// for a note that is new.
func (m Mark) Explain(why error) {
	shelves.Lock()
	defer shelves.Unlock()
	s := shelves.byReason[m.Reason]
	if s == nil {
		s = new(shelf)
		shelves.byReason[m.Reason] = s
	}
	if i := slices.IndexFunc(s.notes, func(n note) bool { return n.id == m.Note }); i >= 0 {
		used := s.notes[i]
		s.notes = append(slices.Delete(s.notes, i, i+1), used)
		return
	}
	if len(s.notes) == notesForReason {
		if time.Since(s.replaced).Abs() < replaceEvery { // a synctest bubble has another clock
			return
		}
		s.notes[0].erase()
		s.notes, s.replaced = slices.Delete(s.notes, 0, 1), time.Now()
	}
	if n, err := writeNote(m.Note, why.Error()); err == nil {
		s.notes = append(s.notes, n)
	}
}

func writeNote(id NoteID, text string) (note, error) {
	n := note{id: id}
	for part := range slices.Chunk([]byte(strings.ReplaceAll(Shorten(text), "\x00", " ")), partSize) {
		page, err := mapName(fmt.Sprintf(noteName, version, id, len(n.parts)) + string(part))
		if err != nil {
			n.erase()
			return note{}, err
		}
		n.parts = append(n.parts, page)
	}
	return n, nil
}

func mapName(name string) ([]byte, error) {
	fd, err := memoryFile(name)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	return unix.Mmap(fd, 0, 1, unix.PROT_NONE, unix.MAP_PRIVATE)
}

func (n note) erase() {
	for _, page := range n.parts {
		_ = unix.Munmap(page)
	}
}

// ReadNotes returns the notes in a process's maps.
func ReadNotes(maps io.Reader) map[NoteID]string {
	const mostNotes = 4096 // far more than a process of ours has
	parts := map[NoteID]*[MaxText/partSize + 1]string{}
	for lines := bufio.NewScanner(maps); lines.Scan() && len(parts) < mostNotes; {
		_, path, _ := strings.Cut(lines.Text(), " /")
		name, ok := memoryFileName("/" + path)
		var itsVersion, part uint
		var id NoteID
		if !ok {
			continue
		} else if _, err := fmt.Sscanf(name, noteName, &itsVersion, &id, &part); err != nil || itsVersion != version || part > MaxText/partSize {
			continue
		}
		if parts[id] == nil {
			parts[id] = new([MaxText/partSize + 1]string)
		}
		parts[id][part] = strings.ReplaceAll(strings.SplitN(name, ":", 5)[4], `\012`, "\n")
	}
	notes := map[NoteID]string{}
	for id, text := range parts {
		notes[id] = strings.Join(text[:], "")
	}
	return notes
}

func memoryFile(name string) (int, error) { return unix.MemfdCreate(name, unix.MFD_CLOEXEC) }

// memoryFileName takes a path as /proc shows it.
func memoryFileName(path string) (string, bool) {
	name, ok := strings.CutPrefix(path, "/memfd:")
	return strings.TrimSuffix(name, " (deleted)"), ok
}
