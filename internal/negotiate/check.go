package negotiate

import (
	"bytes"
	"errors"
	"fmt"
	"io"
)

// A path can pass its handshake and still fail the program: a link with a small
// MTU drops full packets, and some drivers damage one kind of send. So before the
// first connection between two ports depends on it, each kind goes both ways.

// checkSizes are a byte, what every device sends inline, what some do, one
// buffer, and a chain of full segments in packets of the largest size.
var checkSizes = [...]int{1, 40, 200, 2000, 70000}

const checkSize = 1 + 40 + 200 + 2000 + 70000

// A faultError says that a path carries some transfers and not others.
type faultError struct {
	size int
	// err is nil if the bytes arrived, and had changed.
	err error
}

func (e *faultError) Error() string {
	if e.err == nil {
		return fmt.Sprintf("a test transfer of %d bytes arrived changed: an adapter or its driver is faulty", e.size)
	}
	return fmt.Sprintf("a test transfer of %d bytes did not arrive, though shorter ones had: "+
		"check that every link of the fabric has the ports' MTU: %v", e.size, e.err)
}

// checkPattern gives byte i as i modulo 251, plus 1.
func checkPattern(size int) []byte {
	pattern := make([]byte, size)
	for i := range pattern {
		pattern[i] = byte(i%251 + 1)
	}
	return pattern
}

// checkAsDialer sends each transfer alone, so that none shares a message, and
// ends with a byte that says that all were well.
func checkAsDialer(s io.ReadWriter) error {
	for i, size := range checkSizes {
		sent, got := checkPattern(size), make([]byte, size)
		_, err := s.Write(sent)
		if err == nil {
			_, err = io.ReadFull(s, got)
		}
		if err != nil && i == 0 {
			return err // the path may be sound, and the peer gone
		} else if err != nil || !bytes.Equal(sent, got) {
			return &faultError{size, err}
		}
	}
	_, err := s.Write([]byte{1})
	return err
}

// checkAsListener answers a transfer that has changed with zeros: the way back
// might undo the damage to an echo.
func checkAsListener(s io.ReadWriter) error {
	var fault error
	for _, size := range checkSizes {
		got := make([]byte, size)
		if _, err := io.ReadFull(s, got); err != nil {
			return errors.Join(fault, err)
		}
		if !bytes.Equal(got, checkPattern(size)) {
			fault = &faultError{size: size}
			clear(got)
		}
		if _, err := s.Write(got); err != nil {
			return errors.Join(fault, err)
		}
	}
	_, err := io.ReadFull(s, make([]byte, 1))
	return errors.Join(fault, err)
}
