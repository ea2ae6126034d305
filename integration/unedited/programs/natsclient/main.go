// Natsclient works a NATS cluster. It sends to the first node and receives from the
// last, so that every message crosses a route.
package main

import (
	"context"
	"errors"
	"log"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/rsock-go/rnet/integration/unedited/programs/internal/load"
)

const (
	small, large = 128, 16 << 10
	batch        = 64
	// attempt bounds a request that a cluster which is still forming may never answer.
	attempt = time.Second
)

func main() {
	load.Main(map[string]load.Workload{"request": meshed(request), "publish": meshed(publish), "jetstream": meshed(stream)})
}

// connect gives a connection whose loss ends the program: a reconnect would hide it.
func connect(address string) (conn *nats.Conn, err error) {
	err = load.Await("connecting", func() error {
		conn, err = nats.Connect(address, nats.NoReconnect(), nats.Timeout(load.Patience),
			nats.DisconnectErrHandler(func(_ *nats.Conn, err error) { log.Fatal("disconnected: ", err) }),
			nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { log.Fatal(err) }))
		return err
	})
	return conn, err
}

// meshed starts a workload once the sender's node knows of the receiver's subscriptions.
func meshed(workload func(ctx context.Context, sender, receiver *nats.Conn, data *nats.Subscription) (load.Job, error)) load.Workload {
	return func(ctx context.Context, addresses []string) (load.Job, error) {
		sender, senderErr := connect(addresses[0])
		receiver, receiverErr := connect(addresses[len(addresses)-1])
		if err := errors.Join(senderErr, receiverErr); err != nil {
			return load.Job{}, err
		}
		data, dataErr := receiver.SubscribeSync("data")
		_, echoErr := receiver.Subscribe("echo", func(m *nats.Msg) { _ = m.Respond(m.Data) })
		if err := errors.Join(dataErr, echoErr); err != nil {
			return load.Job{}, err
		}
		if err := load.Await("a route", func() error {
			_, err := sender.Request("echo", nil, attempt)
			return err
		}); err != nil {
			return load.Job{}, err
		}
		return workload(ctx, sender, receiver, data)
	}
}

func request(_ context.Context, sender, _ *nats.Conn, _ *nats.Subscription) (load.Job, error) {
	return load.Job{Workers: 1, Batch: 1, Size: 2 * small, Step: func(ctx context.Context, n uint64) error {
		reply, err := sender.RequestWithContext(ctx, "echo", load.Message(n, small))
		if err != nil {
			return err
		}
		return load.Check(reply.Data, n, small)
	}}, nil
}

func publish(_ context.Context, sender, _ *nats.Conn, data *nats.Subscription) (load.Job, error) {
	return load.Job{Workers: 1, Batch: batch, Size: large, Step: func(ctx context.Context, n uint64) error {
		for i := range uint64(batch) {
			if err := sender.Publish("data", load.Message(n*batch+i, large)); err != nil {
				return err
			}
		}
		for i := range uint64(batch) {
			m, err := data.NextMsgWithContext(ctx)
			if err != nil {
				return err
			}
			if err := load.Check(m.Data, n*batch+i, large); err != nil {
				return err
			}
		}
		return nil
	}}, nil
}

// stream stores each message in files on three replicas, and reads it back.
func stream(ctx context.Context, sender, receiver *nats.Conn, _ *nats.Subscription) (load.Job, error) {
	in, inErr := jetstream.New(sender)
	out, outErr := jetstream.New(receiver)
	if err := errors.Join(inErr, outErr); err != nil {
		return load.Job{}, err
	}
	var consumer jetstream.Consumer
	if err := load.Await("a stream with three replicas", func() error {
		ctx, cancel := context.WithTimeout(ctx, attempt)
		defer cancel()
		_, err := in.CreateStream(ctx, jetstream.StreamConfig{Name: "kept", Replicas: 3, MaxBytes: 256 << 20})
		if err == nil {
			consumer, err = out.CreateOrUpdateConsumer(ctx, "kept", jetstream.ConsumerConfig{Durable: "reader", AckPolicy: jetstream.AckNonePolicy})
		}
		return err
	}); err != nil {
		return load.Job{}, err
	}
	messages, err := consumer.Messages()
	return load.Job{Workers: 1, Batch: batch, Size: large, Step: func(ctx context.Context, n uint64) error {
		if err := store(ctx, in, n*batch); err != nil {
			return err
		}
		for i := range uint64(batch) {
			m, err := messages.Next(jetstream.NextContext(ctx))
			if err != nil {
				return err
			}
			if err := load.Check(m.Data(), n*batch+i, large); err != nil {
				return err
			}
		}
		return nil
	}}, err
}

func store(ctx context.Context, js jetstream.JetStream, first uint64) (err error) {
	var acks [batch]jetstream.PubAckFuture
	for i := range acks {
		if acks[i], err = js.PublishAsync("kept", load.Message(first+uint64(i), large)); err != nil {
			return err
		}
	}
	for _, ack := range acks {
		select {
		case <-ack.Ok():
		case err := <-ack.Err():
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
