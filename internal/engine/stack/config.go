package stack

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rsock-go/rnet/ibv"
	"github.com/rsock-go/rnet/rsock/credits"
)

const (
	defaultAckTimeout = time.Second
	maxSpinTime       = 100 * time.Millisecond
)

// Limits is rsock.StackConfig, which explains the fields.
type Limits struct {
	Network                  string
	MemoryLimit, UnreadLimit int64
	SegmentSize              int
	NoSRQ                    bool
}

// Config is rsock.Config, which explains the fields.
type Config struct {
	ReadBuffer, WriteBuffer int
	SpinTime, KeepAlive     time.Duration
	KeepAliveConfig         net.KeepAliveConfig
	HandshakeTimeout        time.Duration
	Path                    ibv.Path
}

// Validate returns an error that names the first bad field.
func (c Config) Validate() error {
	switch {
	case c.ReadBuffer < 0 || c.ReadBuffer > credits.MaxWindow:
		return fmt.Errorf("ReadBuffer %d is outside 0 to %d", c.ReadBuffer, credits.MaxWindow)
	case c.WriteBuffer < 0:
		return fmt.Errorf("WriteBuffer %d is negative", c.WriteBuffer)
	case c.SpinTime > maxSpinTime:
		return fmt.Errorf("SpinTime %v is over %v", c.SpinTime, maxSpinTime)
	case c.HandshakeTimeout < 0:
		return fmt.Errorf("HandshakeTimeout %v is negative", c.HandshakeTimeout)
	case c.Path.Port < 0 || c.Path.Port > 255:
		return fmt.Errorf("field Port is %d, outside 0 to 255", c.Path.Port)
	case c.Path.AckTimeout < 0:
		return errors.New("AckTimeout is negative")
	}
	return nil
}

func (c Config) path() ibv.Path {
	c.Path.AckTimeout = cmp.Or(c.Path.AckTimeout, defaultAckTimeout)
	return c.Path
}

// keepAlive merges the two fields as package net does.
func (c Config) keepAlive() net.KeepAliveConfig {
	if !c.KeepAliveConfig.Enable && c.KeepAlive >= 0 {
		return net.KeepAliveConfig{Enable: true, Idle: c.KeepAlive}
	}
	return c.KeepAliveConfig
}
