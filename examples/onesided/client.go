package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/rsock-go/rnet/ibv"
)

// A client makes one request at a time. After an error it is good only for close.
type client struct {
	cleanup
	grant grant
	cq    ibv.CQ
	qp    ibv.OneSidedQP
	local ibv.MR
}

func dial(ctx context.Context, provider ibv.Provider, server netip.AddrPort) (*client, error) {
	c := &client{}
	if err := c.connect(ctx, provider, server); err != nil {
		return nil, errors.Join(fmt.Errorf("connect to %v: %w", server, err), c.close())
	}
	return c, nil
}

func (c *client) connect(ctx context.Context, provider ibv.Provider, server netip.AddrPort) error {
	endpoint, err := provider.Resolve(ctx, server, ibv.DialOptions{})
	if err != nil {
		return err
	}
	c.add(endpoint)
	dev := endpoint.Device()
	if err := checkDevice(dev); err != nil {
		return err
	}
	pd, err := dev.AllocPD()
	if err != nil {
		return err
	}
	c.add(pd)
	if c.local, err = pd.AllocMR(bufferSize, ibv.AccessLocalWrite); err != nil {
		return err
	}
	c.add(c.local)
	if c.cq, err = dev.CreateCQ(ibv.CQConfig{Entries: 2}); err != nil {
		return err
	}
	c.add(c.cq)
	qp, err := endpoint.CreateQP(pd, ibv.QPConfig{CQ: c.cq, SendDepth: 1, RecvDepth: 1})
	if err != nil {
		return err
	}
	c.add(qp)
	c.qp = qp.(ibv.OneSidedQP) // DeviceAttr.Atomics promises it

	answer, err := endpoint.Connect(ctx, connParams)
	if refusal, ok := errors.AsType[*ibv.RejectError](err); ok {
		if reason := bytes.TrimRight(refusal.PrivateData, "\x00"); len(reason) > 0 {
			return fmt.Errorf("%w: %q", err, reason)
		}
	}
	if err != nil {
		return err
	}
	// Private data may come padded with zeros, so an empty answer has no address.
	if _, err := binary.Decode(answer, binary.BigEndian, &c.grant); err != nil || c.grant.Counter.Addr == 0 {
		return errors.New("the server's answer names no counter")
	}
	return nil
}

// do runs a request on the first size bytes of local memory, and returns them.
func (c *client) do(ctx context.Context, request ibv.OneSidedRequest, size int) ([]byte, error) {
	memory := c.local.Bytes()[:size]
	request.Flags, request.List = ibv.SendSignaled, []ibv.SGE{{Buf: memory, Key: c.local.LocalKey()}}
	if _, err := c.qp.PostOneSided([]ibv.OneSidedRequest{request}); err != nil {
		return nil, err
	}
	var done [1]ibv.Completion
	if _, err := ibv.WaitCompletions(ctx, c.cq, done[:]); err != nil {
		return nil, err
	}
	return memory, done[0].Err()
}

// atomic returns what the counter held before the request.
func (c *client) atomic(ctx context.Context, request ibv.OneSidedRequest) (uint64, error) {
	request.Remote = c.grant.Counter
	old, err := c.do(ctx, request, wordSize)
	if err != nil {
		return 0, err
	}
	return binary.NativeEndian.Uint64(old), nil
}

func (c *client) fetchAdd(ctx context.Context, n uint64) (uint64, error) {
	return c.atomic(ctx, ibv.OneSidedRequest{Op: ibv.OpFetchAdd, Operand: n})
}

func (c *client) compareSwap(ctx context.Context, from, to uint64) (uint64, error) {
	return c.atomic(ctx, ibv.OneSidedRequest{Op: ibv.OpCompareSwap, Compare: from, Operand: to})
}

// write and read move from 1 to bufferSize bytes.
func (c *client) write(ctx context.Context, data []byte) error {
	copy(c.local.Bytes(), data)
	_, err := c.do(ctx, ibv.OneSidedRequest{Op: ibv.OpWrite, Remote: c.grant.Buffer}, len(data))
	return err
}

func (c *client) read(ctx context.Context, size int) ([]byte, error) {
	clear(c.local.Bytes()) // so that what write left there cannot pass for the answer
	data, err := c.do(ctx, ibv.OneSidedRequest{Op: ibv.OpRead, Remote: c.grant.Buffer}, size)
	return bytes.Clone(data), err
}
