package child

import (
	"bufio"
	"cmp"
	"encoding/json"
	"io"
)

// maxLine holds the longest message, the counts of bench's largest incast.
const maxLine = 128 << 10

// A Channel carries one JSON value to a line.
type Channel struct {
	lines *bufio.Scanner
	out   io.Writer
}

// NewChannel receives from in and sends to out.
func NewChannel(in io.Reader, out io.Writer) *Channel {
	lines := bufio.NewScanner(in)
	lines.Buffer(nil, maxLine)
	return &Channel{lines, out}
}

// Send writes one message.
func Send[T any](c *Channel, message T) error { return json.NewEncoder(c.out).Encode(message) }

// Receive reads one message, or returns io.EOF.
func Receive[T any](c *Channel) (message T, err error) {
	if !c.lines.Scan() {
		return message, cmp.Or(c.lines.Err(), io.EOF)
	}
	err = json.Unmarshal(c.lines.Bytes(), &message)
	return message, err
}

// Answer replies to each message until the channel fails or gives io.EOF.
func Answer[Question, Reply any](c *Channel, reply func(Question) Reply) error {
	for {
		question, err := Receive[Question](c)
		if err != nil {
			return err
		}
		if err := Send(c, reply(question)); err != nil {
			return err
		}
	}
}
