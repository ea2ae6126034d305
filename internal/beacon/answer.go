package beacon

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"iter"
	"strings"
	"time"

	"github.com/rsock-go/rnet/rsock"
)

const (
	// MaxText bounds the bytes of a reason's words.
	MaxText = 880
	// maxConns and maxAnswer bound an answer, in connections and in bytes.
	maxConns  = 100_000
	maxAnswer = 96 << 20
)

// Shorten cuts a text to [MaxText].
func Shorten(text string) string {
	if len(text) <= MaxText {
		return text
	}
	return strings.ToValidUTF8(text[:MaxText-len("...")], "") + "..."
}

// A Conn is a connection that has a path, or may get one.
type Conn struct {
	rsock.ConnStats
	// Reason and Why are the class and the words of its fallback, while it has no path.
	Reason string `json:"reason,omitempty"`
	Why    string `json:"why,omitempty"`
}

// An Answer is what a process says of itself.
type Answer struct {
	Conns []Conn
	// Omitted counts the connections that did not fit.
	Omitted int
	Came    time.Time
}

// encode writes a line of JSON for each connection that fits in room bytes.
func encode(conns iter.Seq[Conn], room int) (body []byte, omitted int) {
	var lines bytes.Buffer
	encoder, count := json.NewEncoder(&lines), 0
	for conn := range conns {
		before := lines.Len()
		if count++; count > maxConns || encoder.Encode(&conn) != nil || lines.Len() > room {
			lines.Truncate(before)
			omitted++
		}
	}
	return lines.Bytes(), omitted
}

var errMalformed = errors.New("its answer is malformed")

func decode(body []byte) (conns []Conn, err error) {
	for decoder := json.NewDecoder(bytes.NewReader(body)); ; {
		var conn Conn
		if err := decoder.Decode(&conn); errors.Is(err, io.EOF) {
			return conns, nil
		} else if err != nil || len(conns) == maxConns {
			return nil, errMalformed
		}
		conns = append(conns, conn)
	}
}
