package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"syscall"

	"google.golang.org/grpc"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/rsock-go/rnet"
	"github.com/rsock-go/rnet/internal/leaf/child"
)

type addresses struct{ HTTP, GRPC, Echo string }

// An ending is the first byte of an echo connection: how the client will end it.
type ending byte

const (
	endHalfClose ending = iota
	endReset
)

// failServer ends the server on an error, which the client then notices.
func failServer(err error) {
	if err != nil {
		exitOn(fmt.Errorf("server: %w", err), 1)
	}
}

func serve(network, address string) error {
	grpcServer := grpc.NewServer()
	testpb.RegisterTestServiceServer(grpcServer, echoService{})
	var a addresses
	for bound, run := range map[*string]func(net.Listener) error{
		&a.HTTP: (&http.Server{Handler: http.HandlerFunc(echoBody)}).Serve,
		&a.GRPC: grpcServer.Serve,
		&a.Echo: serveEcho,
	} {
		ln, err := rnet.Listen(network, address)
		if err != nil {
			return err
		}
		*bound = ln.Addr().String()
		go func() { failServer(run(ln)) }()
	}
	client := child.Parent()
	if err := child.Send(client, a); err != nil {
		return err
	}
	err := child.Answer(client, func(struct{}) sample {
		s, err := takeSample()
		failServer(err)
		return s
	})
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func echoBody(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 1<<maxSizeBits))
	failServer(err)
	_, err = w.Write(body)
	failServer(err)
}

type echoService struct {
	testpb.UnimplementedTestServiceServer
}

func (echoService) UnaryCall(_ context.Context, request *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	return &testpb.SimpleResponse{Payload: request.GetPayload()}, nil
}

func (echoService) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) error {
	for {
		request, err := stream.Recv()
		if err != nil {
			return err
		}
		if err := stream.Send(&testpb.StreamingOutputCallResponse{Payload: request.GetPayload()}); err != nil {
			return err
		}
	}
}

func serveEcho(ln net.Listener) error {
	for {
		conn, err := ln.Accept()
		if err != nil {
			return err
		}
		go func() { failServer(errors.Join(echo(conn), conn.Close())) }()
	}
}

func echo(conn net.Conn) error {
	var first [1]byte
	if _, err := io.ReadFull(conn, first[:]); err != nil {
		return err
	}
	// The wrappers keep kernel TCP from splicing, whose pooled pipes would count
	// as descriptors.
	_, err := io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn})
	switch {
	case ending(first[0]) == endHalfClose:
		return err
	case err == nil:
		return errors.New("a reset arrived as EOF")
	case errors.Is(err, syscall.ECONNRESET):
		return nil
	}
	return err
}
