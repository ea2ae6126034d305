package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"slices"
	"sync"

	"github.com/rsock-go/rnet/ibv"
)

const (
	wordSize   = 8
	bufferSize = 4096
)

// A grant is what the server's acceptance carries, in network byte order.
type grant struct {
	Counter, Buffer ibv.RemoteAddr
}

// connParams allow one READ or atomic at a time in each direction.
var connParams = ibv.ConnParams{Retry: 6, ResponderDepth: 1, InitiatorDepth: 1}

// A cleanup closes things in the reverse order of their making.
type cleanup []io.Closer

func (c *cleanup) add(object io.Closer) { *c = append(*c, object) }

func (c *cleanup) close() (err error) {
	for _, object := range slices.Backward(*c) {
		err = errors.Join(err, object.Close())
	}
	return err
}

func checkDevice(dev ibv.Device) error {
	if attr := dev.Attr(); !attr.Atomics {
		return fmt.Errorf("device %s has no atomic operations: %w", attr.Name, errors.ErrUnsupported)
	}
	return nil
}

// A store is the memory that clients reach: one counter for all, and a buffer
// for each. It lives on the device of the first client.
type store struct {
	cleanup
	dev     ibv.Device
	pd      ibv.PD
	cq      ibv.CQ
	counter ibv.MR
	buffers *ibv.MRPool
}

// serve admits up to limit clients at a time until ctx is done, and closes ln.
func serve(ctx context.Context, ln ibv.Listener, limit int, complaints io.Writer) (err error) {
	var s store
	var clients sync.WaitGroup
	ctx, cancel := context.WithCancel(ctx)
	clients.Go(func() {
		<-ctx.Done()
		_ = ln.Close()
	})
	defer func() {
		cancel()
		clients.Wait()
		if err = errors.Join(err, s.close()); s.dev != nil {
			s.dev.Release()
		}
	}()
	logger := log.New(complaints, "onesided: ", 0)
	for {
		request, closed := ln.Accept()
		if closed != nil {
			return nil //nolint:nilerr // Accept fails only after Close
		}
		if s.dev == nil {
			if err := s.open(request.Device(), limit); err != nil {
				return errors.Join(err, request.Close())
			}
		}
		clients.Go(func() {
			peer := request.RemoteAddr()
			if err := errors.Join(s.serveClient(ctx, request), request.Close()); err != nil {
				logger.Printf("client %v: %v", peer, err)
			}
		})
	}
}

func (s *store) open(dev ibv.Device, limit int) (err error) {
	if err := checkDevice(dev); err != nil {
		return err
	}
	dev.Retain()
	s.dev = dev
	if s.pd, err = dev.AllocPD(); err != nil {
		return err
	}
	s.add(s.pd)
	// Every QP needs a CQ, though the server posts nothing.
	if s.cq, err = dev.CreateCQ(ibv.CQConfig{Entries: 1}); err != nil {
		return err
	}
	s.add(s.cq)
	if s.counter, err = s.pd.AllocMR(wordSize, ibv.AccessLocalWrite|ibv.AccessRemoteAtomic); err != nil {
		return err
	}
	s.add(s.counter)
	if s.buffers, err = ibv.NewMRPool(s.pd, limit, bufferSize, ibv.AccessLocalWrite|ibv.AccessRemoteWrite|ibv.AccessRemoteRead); err != nil {
		return err
	}
	s.add(s.buffers)
	return nil
}

// serveClient lends a client a buffer until it leaves. Its key is then worthless.
func (s *store) serveClient(ctx context.Context, request ibv.Endpoint) (err error) {
	if request.Device() != s.dev {
		return errors.Join(errors.New("came by another device"), request.Reject([]byte("the counter is on another device")))
	}
	buffer, err := s.buffers.Get()
	if err != nil {
		return errors.Join(err, request.Reject([]byte("no buffer is free")))
	}
	defer func() { err = errors.Join(err, s.buffers.Put(buffer)) }()
	qp, err := request.CreateQP(s.pd, ibv.QPConfig{CQ: s.cq, SendDepth: 1, RecvDepth: 1})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, qp.Close()) }()

	ctx, leave := context.WithCancel(ctx)
	defer leave()
	params := connParams
	params.OnEvent = func(event ibv.Event) {
		if event.Type != ibv.EventEstablished {
			leave()
		}
	}
	if params.PrivateData, err = binary.Append(nil, binary.BigEndian, grant{s.counter.Remote(), buffer.Remote()}); err != nil {
		return err
	}
	if err := request.Accept(params); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}
