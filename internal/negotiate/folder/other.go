//go:build !linux

package folder

import (
	"errors"
	"net/netip"
)

// Only Linux has shm, so nothing here is reached.

type (
	listing struct{}
	lobby   struct{}

	// A Post needs Linux.
	Post struct{}
	// Knocks need Linux.
	Knocks struct{ Bare bool }
)

func (*Folders) Post(string, Service) (*Post, error)          { return nil, errors.ErrUnsupported }
func (*Folders) Signs(string, netip.AddrPort) (Signs, error)  { return Signs{}, errors.ErrUnsupported }
func (Signs) Knock(Flow) (*Knocks, error)                     { return nil, errors.ErrUnsupported }
func (Entrance) Socket() (int, error)                         { return -1, errors.ErrUnsupported }
func OpenDoorway(string) (*Doorway, error)                    { return nil, errors.ErrUnsupported }
func (*Doorway) Socket() (int, error)                         { return -1, errors.ErrUnsupported }
func (*Doorway) Lost() bool                                   { return false }
func (*Post) Err() error                                      { return nil }
func (*Doorway) Close()                                       {}
func (*Post) Promise(Flow, <-chan struct{}) (*Promise, error) { return nil, errors.ErrUnsupported }
func (*Folders) TurnAway() bool                               { return false }
func (*Post) Close()                                          {}
func (*Post) OnKnock(func())                                  {}
func (*Post) ExpectsBare() bool                               { return false }
func (*Post) Expects() bool                                   { return false }
func (*Knocks) Connected(Flow, bool)                          {}
func (*Knocks) Declined() <-chan struct{}                     { return nil }
func (*Knocks) WhenDeclined(func())                           {}
func (*Knocks) Err() error                                    { return errors.ErrUnsupported }
func (*Knocks) Withdraw(*GreetingID) bool                     { return false }
